"""The results page's sections on errors, beliefs and patching. All of them are our own findings.

Each section is followed by its rules; claims.py says what those are.

    python -m cfglab reproduce --preset laptop --only errors beliefs patching
"""

from pathlib import Path

from cfglab.reports.patching import effect_text
from cfglab.reproduce.claims import (
    SAME_MODEL,
    Claim,
    Finding,
    Folders,
    Part,
    Result,
    read,
    table,
    unless_in_doubt,
)

# Where the model goes wrong


def errors(found: Folders, figures: Path) -> list[Part]:
    (folder,) = found["beyond"]
    result = read(folder, "errors")
    rows = [
        [
            name,
            f"{100 * group['share']:.1f}",
            f"{100 * group['kl_part'] / result['kl']:.1f}",
            f"{100 * group['impossible_part'] / result['impossible']:.1f}",
            f"{group['kl_mean']:.5f}",
        ]
        for name, group in result["by_level"].items()
    ]
    mean_kls = {name: group["kl_mean"] for name, group in result["by_position"].items()}
    best = min(mean_kls, key=lambda tokens: mean_kls[tokens])
    worst = max(mean_kls, key=lambda tokens: mean_kls[tokens])
    columns = ["positions, %", "part of the KL, %", "part of impossible, %", "mean KL"]
    return [
        _rules_are_learned_bottom_up(result),
        _errors_gather_at_high_ends(result),
        folder / "errors_snapshots.png" if result["snapshots"] else "",
        table("the highest level just closed", columns, rows),
        f"{SAME_MODEL} It is scored on {result['samples']:,} strings. *Impossible* is the "
        "probability that it gives to tokens that cannot come next. By position, the mean KL runs "
        f"from {mean_kls[best]:.5f} at tokens {best} to {mean_kls[worst]:.5f} at tokens {worst}. "
        "The order of learning is that of one seed, and levels with the same step are tied.",
        folder / "errors.png",
    ]


def _rules_are_learned_bottom_up(result: Result) -> Finding:
    from_the_bottom = dict(reversed(result["learned_at"].items()))
    phrases = [
        f"{level} never" if step is None else f"{level} from step {step:,}"
        for level, step in from_the_bottom.items()
    ]
    steps = [float("inf") if step is None else step for step in from_the_bottom.values()]
    return Finding(
        "The model learns the grammar's rules from the bottom up",
        paper="",
        ours="at least half learned are " + ", ".join(phrases)
        if steps
        else "no snapshots were kept",
        holds_if="no level comes before the one below it, and the root comes after the lowest",
        held=steps == sorted(steps) and steps[0] < steps[-1] if steps else None,
    )


def _errors_gather_at_high_ends(result: Result) -> Finding:
    min_factor = 2
    by_level = result["by_level"]
    worst = max(by_level, key=lambda name: by_level[name]["kl_part"])
    factor = by_level["NT2"]["kl_mean"] / result["kl"]
    return Finding(
        "Its errors gather where a high level closes",
        paper="",
        ours=f"the KL just after an NT2 is {factor:.1f} times the average. The largest part, "
        f"{by_level[worst]['kl_part'] / result['kl']:.0%}, falls in the group `{worst}`",
        holds_if=f"it is {min_factor} times the average or more",
        held=factor >= min_factor,
    )


# Whether its state holds the exact belief


def beliefs(found: Folders, figures: Path) -> list[Part]:
    (folder,) = found["beyond"]
    result = read(folder, "beliefs")
    levels = list(result["last_tokens"])

    def best_r2(layers: list[Result]) -> list[float]:
        return [max(layer[level]["r2"] for layer in layers) for level in levels]

    trained = best_r2(result["layers"])
    baselines = {
        "untrained, best layer": best_r2(result["untrained_layers"]),
        "last eight tokens": best_r2([result["last_tokens"]]),
        "true next token": best_r2([result["next_token"]]),
    }
    best_baseline = [max(scores) for scores in zip(*baselines.values(), strict=True)]
    rows = {"trained, best layer": trained} | baselines
    cells = [[label, *(f"{r2:.2f}" for r2 in scores)] for label, scores in rows.items()]
    margin = max(
        scores["r2_interval"][1] - scores["r2"]
        for layer in result["layers"] + result["untrained_layers"]
        for scores in layer.values()
    )
    return [
        _state_beats_the_baselines(levels, trained, best_baseline),
        _belief_is_exact(levels, trained),
        folder / "beliefs.png",
        table("R² of the belief", levels, cells),
        f"{SAME_MODEL} The maps are fitted on {result['fit_samples']:,} strings, and scored on "
        f"{result['samples']:,} others. The widest 95% interval of a layer's R² is ±{margin:.2f}, "
        "so a lead of that size may be chance.",
    ]


def _state_beats_the_baselines(
    levels: list[str], trained: list[float], baseline: list[float]
) -> Finding:
    gains = {level: a - b for level, a, b in zip(levels, trained, baseline, strict=True)}
    return Finding(
        "The state holds more of the exact belief than any baseline does",
        paper="",
        ours="R² less the best baseline's is "
        + ", ".join(f"{gain:.2f} on {level}" for level, gain in gains.items()),
        holds_if="that is above 0 on every level",
        held=min(gains.values()) > 0,
    )


def _belief_is_exact(levels: list[str], trained: list[float]) -> Finding:
    min_r2 = 0.9
    worst, level = min(zip(trained, levels, strict=True))
    return Finding(
        "A linear map reads nearly all of that belief",
        paper="",
        ours=f"the best layer's R² is at worst {worst:.2f}, on {level}",
        holds_if=f"it is {min_r2} or more on every level",
        held=worst >= min_r2,
    )


# Whether it uses that state

_LARGE_EFFECT = 0.75
_CONTROLS = {
    "other_position": "another token of the subtree",
    "same_nonterminal": "last token, same nonterminal",
    "untrained": "last token, untrained model",
}


def patching(found: Folders, figures: Path) -> list[Part]:
    (folder,) = found["beyond"]
    levels = read(folder, "patching")["levels"]
    rows = _effect_rows(levels, first_layer=0)
    whole_string = [effect_text(scores["second_string"]) for scores in levels.values()]
    rows.append(["reading the second string itself", *whole_string])
    rows.append(["pairs", *(str(scores["pairs"]) for scores in levels.values())])

    about = f"{SAME_MODEL} The embeddings are copied too, so the token itself may give an effect."
    prefixes = [level for level, scores in levels.items() if not scores["whole"]]
    if prefixes:
        about += f" On {', '.join(prefixes)}, the pairs are prefixes and not whole strings."
    for level, scores in levels.items():
        if scores["identical_twins"]:
            about += (
                f" On {level}, the same nonterminal has the same tokens in "
                f"{scores['identical_twins']} pairs, where that control is 0 by construction."
            )

    # The same test again, with a patch that begins two thirds of the way up the model.
    any_level = next(iter(levels.values()))
    last_layer = len(any_level["last_token"]) - 1
    late_layer = max(2 * last_layer // 3, 1)  # layer 0 is the token's embedding
    late_rows = _effect_rows(levels, first_layer=late_layer)
    passing_late = _levels_above_controls(levels, first_layer=late_layer)
    about_late = (
        f"A patch from layer {late_layer} on leaves the token as it was. Then the same test passes "
        f"on {', '.join(passing_late) or 'no level'}. That depth was chosen after seeing the "
        "reference model's figure"
    )
    return [
        _last_token_is_used(levels, remark=about_late),
        _last_token_is_enough(levels),
        folder / "patching.png",
        table("effect of copying the states of every layer", list(levels), rows),
        about,
        table(f"effect from layer {late_layer} on", list(levels), late_rows),
    ]


def _effect_rows(levels: Result, first_layer: int) -> list[list[str]]:
    return [
        [label, *(effect_text(scores[key][first_layer]) for scores in levels.values())]
        for key, label in ({"last_token": "last token"} | _CONTROLS).items()
    ]


def _doubt_of_levels(levels: Result, failing: list[str]) -> str:
    """Where the second string itself hardly moves the predictions, no part of its states can."""
    if any(levels[level]["second_string"]["effect"] >= _LARGE_EFFECT for level in failing):
        return ""
    return (
        f"On {', '.join(failing)}, even reading the second string has an effect under "
        f"{_LARGE_EFFECT}, so the model needs more training"
    )


def _levels_above_controls(levels: Result, first_layer: int) -> list[str]:
    def beats_controls(scores: Result) -> bool:
        interval = scores["last_token"][first_layer]["effect_interval"]
        highest_control = max(scores[key][first_layer]["effect"] for key in _CONTROLS)
        return interval is not None and interval[0] > max(highest_control, 0)

    return [level for level, scores in levels.items() if beats_controls(scores)]


def _last_token_is_used(levels: Result, remark: str) -> Claim:
    passing = _levels_above_controls(levels, first_layer=0)
    failing = [level for level in levels if level not in passing]
    finding = Finding(
        "On every level that has pairs, later predictions use the state at a subtree's last token",
        paper="",
        ours=f"the test passes on {', '.join(passing) or 'no level'}. {remark}",
        holds_if="on each, from layer 0 on, the effect's whole 95% interval is above 0 and above "
        "every control's estimate",
        held=not failing,
    )
    return unless_in_doubt(finding, _doubt_of_levels(levels, failing))


def _last_token_is_enough(levels: Result) -> Claim:
    effects = {level: scores["last_token"][0]["effect"] for level, scores in levels.items()}
    failing = [level for level in levels if effects[level] < _LARGE_EFFECT]
    finding = Finding(
        "That one state is most of what they use",
        paper="",
        ours="its effect is " + ", ".join(f"{e:.2f} on {level}" for level, e in effects.items()),
        holds_if=f"it is {_LARGE_EFFECT} or more on every level",
        held=not failing,
    )
    return unless_in_doubt(finding, _doubt_of_levels(levels, failing))
