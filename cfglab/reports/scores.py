"""One run's evaluate.json as text: its scores, and what they stand against."""

from collections.abc import Sequence
from typing import Any

from cfglab.evaluate import rate_text
from cfglab.reports import diversity, embeddings


def to_text(result: dict[str, Any], training: dict[str, Any]) -> str:
    rows = {
        f"accuracy, cut {test['cut']}, temperature {test['temperature']:g}": rate_text(test)
        for test in result["completions"]
    }
    rows["KL, nats per token"] = _mean_text(result, "kl", ".6f")
    if "entropy_bits" in result:
        rows["the model's entropy, bits"] = _mean_text(result, "entropy_bits", ".1f")
        rows["the grammar's entropy, bits"] = _mean_text(result, "true_entropy_bits", ".1f")
    lines = ["{run}: {data}, {pos}, {parameters:,} parameters, step {step:,}".format(**result)]
    lines += about_test(result)
    lines += _aligned(rows)
    lines += [f"  {remark}" for remark in remarks(result, training)]
    lines += ["", baselines_text(result["baselines"])]
    if "embeddings" in result:
        lines += ["", embeddings.finding(result["embeddings"])]
    if "diversity" in result:
        lines += ["", diversity.to_text(result)]
    return "\n".join(lines)


def about_test(result: dict[str, Any]) -> list[str]:
    """How this test differs from the run's own, and the name that it is saved under."""
    name = result["record"]["analysis"]
    if name == "evaluate":
        return []
    flags = result["record"]["settings"]
    parts = [f"tested on {result['data']}", *ranges_in_words(flags)]
    if flags["context"]:
        parts.append(f"a context of {flags['context']}")
    return [f"{', '.join(parts)} ({name}.json)"]


def ranges_in_words(flags: dict[str, Any]) -> list[str]:
    """The ranges that are set, among the flags of evaluating or of training."""
    ranges = {name: flags[name] for name in ("lengths", "depths") if flags[name]}
    return [f"{name} {low} to {high}" for name, (low, high) in ranges.items()]


def remarks(result: dict[str, Any], training: dict[str, Any]) -> list[str]:
    """What the scores are about, where that is not simply the run's training strings."""
    found = []
    if result["kl_truncated"]:
        found.append(
            f"{result['kl_truncated']:,} of the grammar's {result['samples']:,} strings overran "
            "the context; KL covers what fits"
        )
    if result["record"]["scored_grammar"] != result["record"]["grammar"]:
        found.append(f"trained on other rules, those of {training['data']}")
    if ranges_in_words(training):
        trained_at = " and ".join(ranges_in_words(training))
        found.append(f"trained at {trained_at}; the truth is the whole {result['data']}'s")
    if training["perturb"] != "none":
        found.append(
            f"trained on perturbed strings; every figure refers to the clean {result['data']}"
        )
    if not result["record"]["finished"]:
        found.append("training is unfinished")
    return found


def baselines_text(baselines: dict[str, Any]) -> str:
    """The result of baselines.compare."""
    ngram = baselines["ngram"]
    rows = {f"n-grams of order {ngram['order']}": _mean_text(ngram, "kl", ".6f")}
    findings = [f"The model is {_better_or_worse(ngram)} the n-grams."]
    heading = "The KL of baselines, on the same strings"
    if "levels" in baselines:
        *learners, _ = baselines["levels"]  # the last is the grammar itself
        for rung in learners:
            label = f"a learner of {_knowledge(rung['level'], baselines)}"
            rows[label] = _mean_text(rung, "kl", ".6f")
        if learners[0]["samples"] < ngram["samples"]:
            heading += f" (for the learners, the first {learners[0]['samples']:,})"
        findings.append(_place_text(baselines))
    return "\n".join([heading, *_aligned(rows), " ".join(findings)])


def _place_text(baselines: dict[str, Any]) -> str:
    worse, better = baselines["between"]
    if worse is None:
        text = f"It is behind even a learner of {_knowledge(better, baselines)}"
    else:
        ends = f"{_knowledge(worse, baselines)} and of {_knowledge(better, baselines)}"
        text = f"It lies between the learners of {ends}"
    for rung in baselines["levels"][:-1]:
        if rung["level"] in (worse, better) and not _is_clear(rung):
            text += f", within chance of {_knowledge(rung['level'], baselines)}"
    return text + "."


def _knowledge(level: int, baselines: dict[str, Any]) -> str:
    if level == 1:
        return "the whole grammar"
    if level == baselines["levels"][0]["level"]:
        return "token frequencies"
    return f"NT{level} and below"


def _better_or_worse(baseline: dict[str, Any]) -> str:
    if not _is_clear(baseline):
        return "within chance of"
    return "better than" if baseline["gap"] < 0 else "worse than"


def _is_clear(baseline: dict[str, Any]) -> bool:
    """Whether the interval of the model's gap to this baseline leaves 0 out."""
    interval: Sequence[float] | None = baseline["gap_interval"]
    return interval is not None and not interval[0] <= 0 <= interval[1]


def _aligned(rows: dict[str, str]) -> list[str]:
    return [f"  {label:<36} {text}" for label, text in rows.items()]


def _mean_text(result: dict[str, Any], key: str, style: str) -> str:
    """A mean, and its interval if it has one."""
    text = format(result[key], style)
    if result[f"{key}_interval"]:
        low, high = result[f"{key}_interval"]
        text += f" ({low:{style}} to {high:{style}})"
    return text
