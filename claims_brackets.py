"""The report's section on the second paper, in which an LSTM learns to close brackets.

The section is followed by its rules; claims.py says what those are. They read the JSON files that
dyck.py writes, in which a number over seeds is a dict of its "median", "low" and "high".

    python reproduce.py --preset laptop --only lstm
"""

from pathlib import Path

import plots
import runs
from bracket_results import CONTROL, generalisation_grid, growth_text
from brackets import MEASURES
from claims import Claim, Folders, Part, Result, table
from intervals import spread_text

# A model has failed to generalise only if it errs so many times as often as its control, which
# trained on every bracket. Without this, brackets that are hard for any model would be enough.
_MIN_TIMES_CONTROL = 2


def study(found: Folders, figures: Path) -> list[Part]:
    """An LSTM makes few mistakes, but has not learned the rule (sections 4.4 to 4.7)."""
    (folder,) = found["lstm"]
    one = runs.read_json(folder / "dyck.json")
    sizes = runs.read_json(folder / "dyck_sizes.json")
    generalisation = runs.read_json(folder / "dyck_generalisation.json")
    decoders = runs.read_json(folder / "dyck_decoders.json")
    transformer = runs.read_json(folder / "dyck_transformer.json")
    experiments = {
        "one model": one,
        "sizes": sizes,
        "generalisation": generalisation,
        "decoders": decoders,
        "transformer": transformer,
    }
    largest_decoded = decoders["rows"][-1]
    memory_was_drawn = any(sizes[f"units_by_{measure}"] for measure in MEASURES)
    return [
        _makes_few_mistakes(one),
        _about_20_units_suffice(sizes),
        *(_memory_grows_exponentially(sizes, measure) for measure in MEASURES),
        *_generalisation_claims(generalisation["rows"]),
        _forgets_what_is_irrelevant(largest_decoded),
        _state_holds_the_depth(largest_decoded),
        _attention_generalises(transformer["rows"]),
        f"The corpus has {one['sentences']:,} sentences, and a step has up to 32. The paper has "
        "100 seeds for generalisation. It does not give its steps, so a sweep with fewer than the "
        "first model may fall short for want of training.",
        _budget_table(experiments),
        "Two criteria were chosen after seeing the laptop run: that growth is not fitted where the "
        "smallest size is enough, and which splits the last claim counts. There, the first turned "
        "the verdict on depth from held to not held, and nothing else changed.",
        folder / "dyck_sizes.png",
        folder / "dyck_errors.png",
        folder / "dyck_memory.png" if memory_was_drawn else "",
        f"{CONTROL} The paper has none. We ask for twice its error, since some brackets are hard "
        "for any model; that is a high bar where the control is poor, since guessing errs 50%. "
        "The splits by depth rest on our reading of embedded depth, which may not be the paper's. "
        "A ratio's divisor counts at least one mistake.",
        plots.markdown("split and model", generalisation_grid(generalisation)),
        folder / "dyck_generalisation.png",
        folder / "dyck_decoders.png",
        folder / "dyck_depth.png",
        "The transformer has Canon layers, "
        f"and {transformer['rows'][-1]['parameters']:,} parameters.",
        plots.markdown("split and model", generalisation_grid(transformer)),
        folder / "dyck_transformer.png",
    ]


def _budget_table(experiments: dict[str, Result]) -> str:
    rows = []
    for name, result in experiments.items():
        seeds = len(result["seeds"]) if "seeds" in result else 1
        rows.append([name, str(seeds), f"{result['steps']:,}", f"{result['test_sentences']:,}"])
    return table("experiment", ["seeds", "steps", "test sentences"], rows)


# Error and memory


def _makes_few_mistakes(one: Result) -> Claim:
    max_error = 0.005
    low, high = one["error_interval"]
    return Claim(
        f"An LSTM of {one['hidden']} units makes few mistakes",
        paper="0.38% error",
        ours=f"{one['error']:.3%} error (95% interval {low:.3%} to {high:.3%}), for one seed",
        holds_if=f"the error is {max_error:.1%} or less",
        held=one["error"] <= max_error,
    )


def _about_20_units_suffice(sizes: Result) -> Claim:
    max_error = 0.01
    min_units = 14
    max_units = 26
    errors = {int(units): error for units, error in sizes["error"].items()}
    enough = [units for units, error in errors.items() if error["median"] <= max_error]
    near_20 = min(errors, key=lambda units: abs(units - 20))
    ours = (
        f"after {sizes['steps']:,} steps, the error with {near_20} units is "
        f"{spread_text(errors[near_20], '.2f', scale=100)}%, and "
    )
    if enough:
        ours += f"{max_error:.0%} takes {min(enough)} units"
    else:
        ours += f"no size reaches {max_error:.0%}"
    return Claim(
        "About 20 units reach 1% error",
        paper="1% near 20 units",
        ours=ours,
        holds_if=f"it takes {min_units} to {max_units} units",
        held=bool(enough) and min_units <= min(enough) <= max_units,
    )


def _memory_grows_exponentially(sizes: Result, measure: str) -> Claim:
    """The threshold is the R² of a power law."""
    fits = sizes[f"growth_with_{measure}"]  # None if there were too few points to fit
    return Claim(
        f"The memory needed grows exponentially with {measure}",
        paper="exponential growth",
        ours=growth_text(sizes, measure),
        holds_if="the exponential has the higher R²",
        held=fits["exponential"] > fits["power_law"] if fits else None,
    )


# Generalisation. There is a row for each model, split and measure (distance or depth).


def _generalisation_claims(rows: list[Result]) -> list[Claim]:
    smallest = min(row["hidden"] for row in rows)
    largest = max(row["hidden"] for row in rows)
    more = "by more than the regular split"
    return [
        _fails_out_of_sample(rows, "regular", smallest, paper="by 5.4 and 5.9", min_factor=3),
        _fails_out_of_sample(rows, "regular", largest, paper="by 8.1 to 14.3", min_factor=4),
        _fails_out_of_sample(rows, "random", smallest, paper=more, min_factor=3),
        _fails_out_of_sample(rows, "extrapolation", smallest, paper=more, min_factor=3),
    ]


def _fails_out_of_sample(
    rows: list[Result], split: str, units: int, paper: str, min_factor: int
) -> Claim:
    by_measure = {
        row["measure"]: row for row in rows if row["split"] == split and row["hidden"] == units
    }
    verdicts = []
    sentences = []
    for measure in MEASURES:
        factor = by_measure[measure]["ratio"]  # the error out of sample, over the error in sample
        times_control = by_measure[measure]["ratio_to_control"]["median"]
        met = factor["median"] >= min_factor and times_control >= _MIN_TIMES_CONTROL
        verdicts.append(met)
        sentences.append(
            f"split by {measure}, a factor of {spread_text(factor, ',.1f')} and "
            f"{times_control:.2f} times the control's error ({'met' if met else 'missed'})"
        )
    return Claim(
        f"With {units} units, the {split} split multiplies the error out of sample",
        paper=paper,
        ours="; ".join(sentences),
        holds_if=f"both splits give a factor of {min_factor} or more, "
        f"and {_MIN_TIMES_CONTROL} times the control's error or more",
        held=all(verdicts),
    )


def _attention_generalises(rows: list[Result]) -> Claim:
    """The threshold is half of the splits on which the largest LSTM fails."""

    def times_control(model: str) -> dict[tuple[str, str], float]:
        """For each split. The rows are in order of size, so the largest model's number stays."""
        return {
            (row["split"], row["measure"]): row["ratio_to_control"]["median"]
            for row in rows
            if row["model"] == model
        }

    lstm = times_control("lstm")
    transformer = times_control("transformer")
    lstm_fails = [split for split in lstm if lstm[split] >= _MIN_TIMES_CONTROL]
    wins = sum(transformer[split] < _MIN_TIMES_CONTROL for split in lstm_fails)
    return Claim(
        "Attention generalises where recurrence does not",
        paper="it does not test this",
        ours=f"the LSTM has {_MIN_TIMES_CONTROL} times its control's error or more in "
        f"{len(lstm_fails)} splits, and the transformer stays under that in {wins} of them",
        holds_if="the transformer does so in most of them",
        held=wins > len(lstm_fails) / 2 if lstm_fails else None,
    )


# What the state holds


def _forgets_what_is_irrelevant(row: Result) -> Claim:
    min_factor = 5
    relevant = row["relevant"]["4"]  # the decoder's error on the fourth-last character
    irrelevant = row["irrelevant"]["4"]
    return Claim(
        f"An LSTM of {row['hidden']} units forgets the fourth-last character if it is irrelevant",
        paper="the decoder's error is 33%, against 1.8% if it is relevant",
        ours=f"{spread_text(irrelevant, '.1f', scale=100)}%, "
        f"against {spread_text(relevant, '.1f', scale=100)}%",
        holds_if=f"the first is {min_factor} times the second or more",
        held=irrelevant["median"] >= min_factor * relevant["median"],
    )


def _state_holds_the_depth(row: Result) -> Claim:
    max_share = 0.5
    error = row["depth_error"]
    constants_error = row["depth_error_of_constant"]["median"]
    return Claim(
        "Its state holds the depth",
        paper="a figure only",
        ours=f"the decoder is off by {spread_text(error, '.2f')}, "
        f"and a constant guess by {constants_error:.2f}",
        holds_if=f"the decoder's error is {max_share:.0%} of the constant's or less",
        held=error["median"] <= max_share * constants_error,
    )
