"""Score runs by accuracy, KL and diversity (Results 1 to 3), and compare them.

python -m cfglab evaluate runs/demo-rot-demo-seed0 --samples 2000
python -m cfglab evaluate runs/demo-rot-demo-seed0 --data demo3f
python -m cfglab evaluate runs/cfg3b-*
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cfglab import diversity, grammar, implicit, machine, parse, plots, runs, transfer
from cfglab.cli import flag, notice, read_flags, run_script
from cfglab.config import MAY_CHANGE
from cfglab.evaluate import MOST_SAMPLES, affordable, rate_text, score, setup_for
from cfglab.grammar import Grammar, InputError
from cfglab.intervals import spread, spread_text
from cfglab.reports import curves, embeddings
from cfglab.reports import diversity as diversity_report

_DIVERSITY_STREAM = 9  # each use of a seed has its own stream of random numbers


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(runs.RunFlags):
    runs: tuple[str, ...] = flag(
        (), "run folders, before any flag; several are compared", positional=True
    )
    samples: int | None = flag(
        None, "strings behind each number (default: up to 2000, by cost)", least=1
    )
    cut: int | None = flag(None, "the length of the prompts (default: the grammar's own)", least=0)
    diversity: bool = flag(True, "add Appendix B's tests, if the grammar is layered")
    temperature: tuple[float, ...] = flag((), "temperatures to try beside 1; 0 is greedy", least=0)
    seed: int = flag(0, "fixes the prompts and the sampling", least=0)
    figure: str | None = flag(
        None, "a file for the runs' training curves (default: beside the runs)"
    )
    # Each of the next four makes another test than the run's own. Unset, each is None, which is
    # also how a result that was saved without it reads.
    data: str | None = flag(None, "score on this grammar, which needs the run's terminals")
    context: int | None = flag(
        None, "the most tokens that the model reads (default: its own)", least=2
    )
    lengths: tuple[int, ...] = flag(None, "LOW HIGH: test on strings of these lengths", least=0)
    depths: tuple[int, ...] = flag(None, "LOW HIGH: test on strings of these depths", least=0)

    def __post_init__(self) -> None:
        for name, ends in _ranges(asdict(self)).items():
            if len(ends) != 2 or ends[0] > ends[1]:
                raise InputError(f"--{name} takes LOW and HIGH, in that order, such as 4 20")


def _ranges(flags: dict[str, Any]) -> dict[str, Sequence[int]]:
    """The ranges that are set, among the flags of this script or of train.py."""
    return {name: flags[name] for name in ("lengths", "depths") if flags.get(name)}


def _ranges_in_words(flags: dict[str, Any]) -> list[str]:
    return [f"{name} {low} to {high}" for name, (low, high) in _ranges(flags).items()]


class _Scored(NamedTuple):
    result: dict[str, Any]
    training: dict[str, Any]  # the run's settings


def main() -> None:
    config = EvaluateConfig(**read_flags(EvaluateConfig, __doc__))
    if config.figure:
        plots.checked_path(config.figure)
    machine.tune_cpu()
    device = machine.pick_device(config.device)
    folders = runs.each_run(config.runs, asdict(config))
    other_grammar = None if config.data is None else grammar.load(config.data).finite
    for folder in folders:
        runs.require_causal(folder, "generating strings")
        training = runs.read_config(folder)
        if training.layer and not config.layer_file:
            raise InputError(
                f"{folder} has a layer of its own, {training.pos}, and only you "
                "can say which file to run for it; add --layer_file FILE.py"
            )
        if other_grammar:
            _require_same_terminals(other_grammar, runs.read_grammar(folder), folder)

    scored = []
    unsaved = []  # a result that cannot be saved is still printed, and the error comes last
    try:
        for folder, flags in folders.items():
            analysis = runs.open_analysis("evaluate", folder, flags, device)
            run = analysis.run
            g = other_grammar or run.grammar
            analysis = _named_for_test(analysis, g, config)
            result, strings = _score_run(run, folder, g, config)
            scored.append(_Scored(result, asdict(run.config)))
            try:
                with runs.saving(analysis, result) as out:
                    _write_files(run, result, strings, out, analysis.name)
            except InputError as error:
                unsaved.append(error)
    finally:
        if scored:
            print(_output(scored, as_json=config.json))
    if unsaved:
        raise InputError("; ".join(map(str, unsaved)))
    if len(scored) > 1 or config.figure:
        beside_runs = Path(config.runs[0]).resolve().parent
        figure = Path(config.figure or Path(config.out or beside_runs) / "curves.png")
        _draw_curves(scored, figure)
        notice(f"the training curves are {figure}")


def _require_same_terminals(g: Grammar, trained_on: Grammar, folder: str) -> None:
    if g.terminals != trained_on.terminals:
        odd_ones = sorted(set(g.terminals) ^ set(trained_on.terminals))
        fault = f"only one of them has {odd_ones[0]!r}" if odd_ones else "their order differs"
        raise InputError(
            f"{g.name} needs the terminals of {folder}'s {trained_on.name}, but {fault}; "
            "choose another --data"
        )


def _named_for_test(analysis: runs.Analysis, g: Grammar, config: EvaluateConfig) -> runs.Analysis:
    """Only the run's own test is evaluate.json. Another is, say, evaluate-lengths40-80.json."""
    parts = [analysis.name]
    if config.data is not None:
        parts += [g.name, g.digest[:6]]  # two grammars may share a name
    if config.context:
        parts.append(f"context{config.context}")
    parts += [f"{name}{low}-{high}" for name, (low, high) in _ranges(asdict(config)).items()]
    name = "-".join(parts)
    record = analysis.record | {"analysis": name, "scored_grammar": g.digest}
    return replace(analysis, name=name, record=record)


def _score_run(
    run: runs.Run, name: str, g: Grammar, config: EvaluateConfig
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The contents of evaluate.json and of samples.txt. A range has no unprompted samples."""
    context = config.context or run.model.config.context
    model = transfer.with_context(run.model, context)
    setup = replace(setup_for(model), context=context)
    samples = config.samples or affordable(model)
    if not config.samples and samples < MOST_SAMPLES:
        notice(f"only {samples:,} strings, since this model is slow here; --samples sets more")
    result = {
        "run": name,
        "data": g.name,
        "pos": _type_name(asdict(run.config)),
        "step": run.step,
        "parameters": run.model.parameter_count,
    }

    if config.lengths or config.depths:
        result |= transfer.score_range(
            model,
            g,
            lengths=config.lengths,
            depths=config.depths,
            samples=samples,
            cut=config.cut,
            temperatures=config.temperature,
            seed=config.seed,
            setup=setup,
        )
        return result, []

    scores, strings = score(
        model,
        g,
        samples,
        cut=config.cut,
        temperatures=config.temperature,
        seed=config.seed,
        setup=setup,
    )
    result |= scores
    if run.config.implicit and config.data is None:
        result["embeddings"] = implicit.grouping(_embeddings(run), implicit.bags_of(g))
    if config.diversity and g.levels:
        valid = [x for x, ok in zip(strings, parse.accepts(g, strings), strict=True) if ok]
        if diversity.applies(g, valid):
            rng = np.random.default_rng([config.seed, _DIVERSITY_STREAM])
            result |= diversity.compare(g, valid, rng)
    return result, strings


def _type_name(training: dict[str, Any]) -> str:
    """The type of attention, or the name of the user's layer: GRU for my_layers.py:GRU."""
    if training.get("layer"):
        return training["layer"].rpartition(":")[2]
    return training["pos"]


def _embeddings(run: runs.Run) -> np.ndarray:
    """The terminals' rows of the embedding table."""
    return run.model.tokens.weight[: run.grammar.eos].numpy(force=True)


def _write_files(
    run: runs.Run, result: dict[str, Any], strings: list[np.ndarray], out: Path, name: str
) -> None:
    if strings:
        lines = "".join(run.grammar.decode(x) + "\n" for x in strings)
        (out / "samples.txt").write_bytes(lines.encode())
    if "embeddings" in result:
        embeddings.report(_embeddings(run), implicit.bags_of(run.grammar), out)
    if "diversity" in result:
        diversity_report.draw(result, out)
    if name != "evaluate":  # keep them apart from the files of the run's own test
        for file in list(out.iterdir()):
            file.rename(out / f"{name}-{file.name}")


def _output(scored: list[_Scored], *, as_json: bool) -> str:
    results = [result for result, _ in scored]
    if as_json:
        return json.dumps(results[0] if len(results) == 1 else results)
    if len(scored) == 1:
        return _one_run_text(*scored[0])

    # Only scores on the same rules can be compared, whatever their grammars are called.
    by_rules = defaultdict(list)
    for run in scored:
        by_rules[run.result["record"]["scored_grammar"]].append(run)
    tables = []
    for digest, group in by_rules.items():
        first = group[0].result
        heading = [f"{first['data']}, rules {digest}"] if len(by_rules) > 1 else []
        tables.append("\n".join([*heading, *_about_test(first), _comparison_text(group)]))
    return "\n\n".join(tables)


def _one_run_text(result: dict[str, Any], training: dict[str, Any]) -> str:
    rows = {_label(test): rate_text(test) for test in result["completions"]}
    rows["KL, nats per token"] = _mean_text(result, "kl", ".6f")
    if "entropy_bits" in result:
        rows["the model's entropy, bits"] = _mean_text(result, "entropy_bits", ".1f")
        rows["the grammar's entropy, bits"] = _mean_text(result, "true_entropy_bits", ".1f")
    lines = ["{run}: {data}, {pos}, {parameters:,} parameters, step {step:,}".format(**result)]
    lines += _about_test(result)
    lines += [f"  {label:<36} {text}" for label, text in rows.items()]
    lines += _caveats(result, training)
    if "embeddings" in result:
        lines += ["", embeddings.finding(result["embeddings"])]
    if "diversity" in result:
        lines += ["", diversity_report.to_text(result)]
    return "\n".join(lines)


def _about_test(result: dict[str, Any]) -> list[str]:
    """How this test differs from the run's own, and the name that it is saved under."""
    name = result["record"]["analysis"]
    if name == "evaluate":
        return []
    flags = result["record"]["settings"]
    parts = [f"tested on {result['data']}", *_ranges_in_words(flags)]
    if flags["context"]:
        parts.append(f"a context of {flags['context']}")
    return [f"{', '.join(parts)} ({name}.json)"]


def _recipe(training: dict[str, Any]) -> dict[str, Any]:
    """The settings that the seeds of one experiment share."""
    return {k: v for k, v in training.items() if k not in ("seed", "samples", *MAY_CHANGE)}


def _seeds_together(scored: list[_Scored]) -> list[list[_Scored]]:
    """Groups of runs that differ only in the seed."""
    groups = defaultdict(list)
    for run in scored:
        record = run.result["record"]
        groups[repr(_recipe(run.training)), record["grammar"], record["finished"]].append(run)
    return list(groups.values())


def _comparison_text(scored: list[_Scored]) -> str:
    """A line for each run, and the spread over each group of seeds."""
    run_width = max(len(result["run"]) for result, _ in scored)
    pos_width = max(len("pos"), *(len(result["pos"]) for result, _ in scored))

    def line(run: str, pos: str, parameters: str, kl: str, entropy: str, accuracy: str) -> str:
        cells = [run.ljust(run_width), pos.ljust(pos_width), parameters.rjust(10), kl.rjust(8)]
        if "entropy_bits" in scored[0].result:
            cells.append(entropy.rjust(14))
        return "  ".join([*cells, accuracy])

    cut = scored[0].result["completions"][0]["cut"]
    lines = [line("run", "pos", "parameters", "KL", "entropy (true)", f"accuracy at cut {cut}")]
    for group in _seeds_together(scored):
        for result, training in group:
            entropy = ""
            if "entropy_bits" in result:
                entropy = f"{result['entropy_bits']:.1f} ({result['true_entropy_bits']:.1f})"
            size = f"{result['parameters']:,}"
            kl = f"{result['kl']:.6f}"
            lines.append(line(result["run"], result["pos"], size, kl, entropy, rate_text(result)))
            lines += [f"  {_label(test)}: {rate_text(test)}" for test in result["completions"][1:]]
            lines += _caveats(result, training)
        if len(group) > 1:
            accuracy = spread_text(spread(result["accuracy"] for result, _ in group), ".2%")
            kl = spread_text(spread(result["kl"] for result, _ in group), ".6f")
            lines.append(f"  over {len(group)} seeds: median accuracy {accuracy}, median KL {kl}")
    return "\n".join(lines)


def _draw_curves(scored: list[_Scored], path: Path) -> None:
    several_grammars = len({result["record"]["grammar"] for result, _ in scored}) > 1
    settings = []
    for group in _seeds_together(scored):
        result, training = group[0]
        g = runs.read_grammar(result["run"])
        name = f"{g.name} (rules {g.digest[:6]})" if several_grammars else g.name
        held_out = ", ".join([name, *_ranges_in_words(training)])
        logs = [runs.read_log(run.result["run"]) for run in group]
        if all(logs):
            settings.append(curves.Setting(result["pos"], _recipe(training), held_out, logs))
    if settings:
        curves.draw(settings, path)


def _caveats(result: dict[str, Any], training: dict[str, Any]) -> list[str]:
    lines = []
    if result["kl_truncated"]:
        lines.append(
            f"  {result['kl_truncated']:,} of the grammar's {result['samples']:,} strings overran "
            "the context; KL covers what fits"
        )
    if result["record"]["scored_grammar"] != result["record"]["grammar"]:
        lines.append(f"  trained on other rules, those of {training['data']}")
    if _ranges(training):
        trained_at = " and ".join(_ranges_in_words(training))
        lines.append(f"  trained at {trained_at}; the truth is the whole {result['data']}'s")
    if training["perturb"] != "none":
        lines.append(
            f"  trained on perturbed strings; every figure refers to the clean {result['data']}"
        )
    if not result["record"]["finished"]:
        lines.append("  the run is unfinished")
    return lines


def _label(test: dict[str, Any]) -> str:
    return f"accuracy, cut {test['cut']}, temperature {test['temperature']:g}"


def _mean_text(result: dict[str, Any], key: str, style: str) -> str:
    """A mean, and its interval if it has one."""
    text = format(result[key], style)
    if result[f"{key}_interval"]:
        low, high = result[f"{key}_interval"]
        text += f" ({low:{style}} to {high:{style}})"
    return text


if __name__ == "__main__":
    run_script(main)
