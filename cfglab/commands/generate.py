"""Let a run's model write, and mark the first impossible token of each sample.

python -m cfglab generate runs/demo-rot-demo-seed0 --prompt "3 1"
python -m cfglab generate runs/demo-rot-demo-seed0 --prompt "3 1" --probabilities
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cfglab import evaluate, machine, runs, samples
from cfglab.cli import flag, read_flags, run_script
from cfglab.grammar import Grammar, InputError
from cfglab.reports import samples as report


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(runs.RunFlags):
    run: str = flag(..., "a run folder", positional=True)
    prompt: str = flag("", 'the tokens that each sample begins with, such as "3 1"')
    samples: int | None = flag(
        None, "strings to write (default: 5, or 1 with --probabilities)", least=1
    )
    temperature: float = flag(1.0, "divides the logits; 0 is greedy", least=0)
    probabilities: bool = flag(
        False, "show the model's next-token probabilities beside the exact ones"
    )
    seed: int = flag(0, "fixes the sampling", least=0)
    out: str | None = flag(None, "a folder for generate.json (default: nothing is saved)")


def main() -> None:
    config = GenerateConfig(**read_flags(GenerateConfig, __doc__))
    runs.require_causal(config.run, "generating strings")
    machine.tune_cpu()
    device = machine.pick_device(config.device)
    analysis = runs.open_analysis("generate", config.run, asdict(config), device)
    result = _write_samples(analysis.run, config)
    print(json.dumps(result) if config.json else report.to_text(result))
    if config.out:
        with runs.saving(analysis, result):
            pass  # there are no files but the result


def _write_samples(run: runs.Run, config: GenerateConfig) -> dict[str, Any]:
    g = run.grammar
    setup = evaluate.setup_for(run.model)
    prompt = _read_prompt(g, config.prompt, setup.context)
    count = config.samples or (1 if config.probabilities else 5)
    prompts = np.tile(prompt, (count, 1))
    rng = np.random.default_rng(config.seed)
    done = evaluate.complete(run.model, g, prompts, rng, config.temperature, setup)

    entries = []
    for sample in samples.judge(g, done.strings, done.ended):
        entry: dict[str, Any] = {
            "text": samples.marked(g, sample),
            "verdict": samples.verdict(g, sample, len(prompt)),
        }
        if config.probabilities:
            predicted = samples.predictions(run.model, g, sample, setup)
            entry["choices"] = samples.choices(g, sample, predicted)
        entries.append(entry)
    return {
        "run": config.run,
        "data": g.name,
        "step": run.step,
        "temperature": config.temperature,
        "valid": int(done.valid.sum()),
        "samples": entries,
    }


def _read_prompt(g: Grammar, text: str, context: int) -> np.ndarray:
    prompt = g.encode(text)
    for word, token in zip(g.split(text), prompt, strict=True):
        if token < 0:
            raise InputError(
                f"the prompt has {word!r}, which is not a terminal of {g.name}; "
                f"use {samples.listed(g, np.arange(g.eos))}"
            )
    if len(prompt) >= context:
        raise InputError(
            f"a prompt of {len(prompt)} tokens leaves no room in a context of {context}; shorten it"
        )
    return prompt


if __name__ == "__main__":
    run_script(main)
