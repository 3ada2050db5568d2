"""The report's section on the second paper, in which an LSTM learns to close brackets.

The section is followed by its rules; claims.py says what those are. They read the JSON files that
dyck.py writes, in which a number over seeds is a dict of its "median", "low" and "high".

    python -m cfglab reproduce --preset laptop --only lstm
"""

from pathlib import Path

from cfglab import plots, runs
from cfglab.brackets import MEASURES
from cfglab.brackets.results import CONTROL, generalisation_grid, growth_text
from cfglab.intervals import Spread, spread_text
from cfglab.reproduce.claims import (
    COMPETENT,
    Claim,
    Finding,
    Folders,
    Part,
    Result,
    table,
    unless_in_doubt,
    untested,
)

_FEW_MISTAKES = 0.005  # the error of a large LSTM that has been trained for long enough
_ERROR_OF_20_UNITS = 0.01  # the paper's
_CHANCE = 0.45  # guessing errs 50% of the time, and so does a model that errs this often or more
_MUCH_WORSE = 1.5  # the least factor that counts as "much worse"
_PAPERS_UNITS = 10  # of the models whose generalisation the paper reports in full
_SEEN_SEEDS = range(10)  # whose results were known when the criteria were written
_MIN_TIMES_CONTROL = 2  # in our own tests, a model that errs so much more has not generalised

_Rows = dict[tuple[str, str, int], Result]  # by split, measure and units


def study(found: Folders, figures: Path) -> list[Part]:
    """An LSTM makes few mistakes, but has not learned the rule (sections 4.2 to 4.7)."""
    (folder,) = found["lstm"]
    one = runs.read_json(folder / "dyck.json")
    sizes = runs.read_json(folder / "dyck_sizes.json")
    generalisation = runs.read_json(folder / "dyck_generalisation.json")
    decoders = runs.read_json(folder / "dyck_decoders.json")
    transformer = runs.read_json(folder / "dyck_transformer.json")
    sweeps = {
        "sizes": sizes,
        "generalisation": generalisation,
        "decoders": decoders,
        "transformer": transformer,
    }
    if not all("depth_from" in sweep for sweep in sweeps.values()):
        return [
            _makes_few_mistakes(one),
            "The sweeps are from version 0.1, and lack what the other claims need. Run them again.",
        ]

    memory_was_drawn = any(sizes[f"units_by_{measure}"] for measure in MEASURES)
    return [
        _makes_few_mistakes(one),
        *_size_claims(sizes),
        *_initialisation_claims(generalisation),
        *_generalisation_claims(generalisation),
        *_decoder_claims(decoders["rows"][-1]),
        *_control_findings(generalisation),
        _attention_generalises(transformer["rows"]),
        folder / "dyck_generalisation.png",
        _ratio_table(generalisation),
        "A factor above 1 need not be a failure to generalise. The regular split trains on `[]` "
        "and `{}`, the commonest clauses and the easiest, so its sample is easier than the rest. "
        "In the figure, compare each dashed line with the solid one of its colour.",
        f"The corpus has {one['sentences']:,} sentences, and a step has up to 32. The count of an "
        f"embedded depth begins with the {generalisation['depth_from']}. The paper has 100 seeds "
        "for generalisation, and does not give its steps.",
        _budget_table({"one model": one} | sweeps),
        _changed_criteria(list(sweeps.values())),
        folder / "dyck_sizes.png",
        folder / "dyck_errors.png",
        folder / "dyck_memory.png" if memory_was_drawn else "",
        f"{CONTROL} The paper has none. A ratio's divisor counts at least one mistake, so a ratio "
        "in the thousands only says that there was hardly a mistake in sample.",
        plots.markdown("split and model", generalisation_grid(generalisation)),
        folder / "dyck_decoders.png",
        folder / "dyck_depth.png",
        "The transformer has Canon layers, "
        f"and {transformer['rows'][-1]['parameters']:,} parameters.",
        plots.markdown("split and model", generalisation_grid(transformer)),
        folder / "dyck_transformer.png",
    ]


def _changed_criteria(sweeps: list[Result]) -> str:
    seeds = {seed for sweep in sweeps for seed in sweep["seeds"]}
    if seeds.isdisjoint(_SEEN_SEEDS):
        freshness = f"The sweeps here use fresh seeds, from {min(seeds)} on."
    else:
        freshness = "**The sweeps here use some of those seeds, so they are not a fresh test.**"
    return (
        f"These criteria were changed after seeing seeds 0 to {_SEEN_SEEDS[-1]}: depth is counted "
        "within the clause; growth is fitted only where the demand rises, and needs a clear "
        "winner; the paper's claims on splits ask nothing of the control; the random and "
        "extrapolation splits are compared with the regular one; and which splits the "
        "transformer's test counts. The tests of initialisation, of the seeds, of the best size "
        f"and of the tenth-last character were written then too. {freshness} Two tests were made "
        "stricter after seeing seeds 100 to 102. Extrapolation is compared value by value, since "
        "even a control passed the earlier test, on its ratio; no verdict changed. And growth has "
        'no verdict if the seeds disagree, which withdrew a verdict of "differs" on depth.'
    )


def _ratio_table(generalisation: Result) -> str:
    rows = _by_split(generalisation)
    sizes = _sizes(rows)
    lines = []
    for split, measure in dict.fromkeys(key[:2] for key in rows):
        ratios = [rows[split, measure, units]["ratio"]["median"] for units in sizes]
        lines.append([f"{split} by {measure}", *(f"{ratio:,.1f}" for ratio in ratios)])
    return table("error out of sample / in sample", [f"{n} units" for n in sizes], lines)


def _budget_table(experiments: dict[str, Result]) -> str:
    rows = []
    for name, result in experiments.items():
        seeds = len(result["seeds"]) if "seeds" in result else 1
        rows.append([name, str(seeds), f"{result['steps']:,}", f"{result['test_sentences']:,}"])
    return table("experiment", ["seeds", "steps", "test sentences"], rows)


def _percent(error: Spread) -> str:
    return spread_text(error, ".2f", scale=100) + "%"


def _doubt_of_training(units: int, error: float, most: float = _FEW_MISTAKES) -> str:
    """Empty if a model with this error has learned its task. A sweep asks this of its largest."""
    if error <= most:
        return ""
    return f"With {units} units the error is {error:.2%}; training must take it to {most:.1%}"


# Error and memory


def _makes_few_mistakes(one: Result) -> Claim:
    low, high = one["error_interval"]
    claim = Claim(
        f"An LSTM of {one['hidden']} units makes few mistakes",
        paper="0.38% error",
        ours=f"{one['error']:.3%} error (95% interval {low:.3%} to {high:.3%}), for one seed",
        holds_if=f"the error is {_FEW_MISTAKES:.1%} or less",
        held=one["error"] <= _FEW_MISTAKES,
    )
    return unless_in_doubt(claim, _doubt_of_training(one["hidden"], one["error"]))


def _size_claims(sizes: Result) -> list[Claim]:
    largest = max(sizes["error"], key=int)
    doubt = _doubt_of_training(int(largest), sizes["error"][largest]["median"])
    claims = [_about_20_units_suffice(sizes)]
    claims += [_memory_grows_exponentially(sizes, measure) for measure in MEASURES]
    return [unless_in_doubt(claim, doubt) for claim in claims]


def _about_20_units_suffice(sizes: Result) -> Claim:
    max_error = _ERROR_OF_20_UNITS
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
    """The rival is a power law, which includes a straight line."""
    min_factor = 2  # between the shares of the variance that the two fits leave unexplained
    min_sizes = 5
    fits = sizes[f"growth_with_{measure}"]  # None if there were too few points to fit
    claim = Claim(
        f"The memory needed grows exponentially with {measure}",
        paper="exponential growth",
        ours=growth_text(sizes, measure),
        holds_if=f"1 - R² is {min_factor} times as large for the power law, or more",
        held=bool(fits) and fits["exponential"] > fits["power_law"],
    )
    needed = {units["median"] for units in sizes[f"units_by_{measure}"].values()}
    if not fits or len(needed) < min_sizes:
        return untested(claim, f"The fit needs a demand that passes through {min_sizes} sizes")
    better, worse = sorted(1 - r_squared for r_squared in fits.values())
    if worse < min_factor * better:
        return untested(claim, "The fits cannot be told apart; that needs longer sentences")
    by_seed = [fit for fit in sizes.get(f"growth_by_seed_with_{measure}", []) if fit]
    in_favour = sum(fit["exponential"] > fit["power_law"] for fit in by_seed)
    if 0 < in_favour < len(by_seed):
        doubt = (
            f"The seeds disagree: the exponential fits better for {in_favour} of {len(by_seed)}. "
            "It needs ten seeds and all 25 of the paper's sizes: about four hours of one core"
        )
        return untested(claim, doubt)
    return claim


# Initialisation. A row has one size's errors, with and without a start on short sentences.

_BAD_MINIMUM = "twice the error of its size's best run, and a point more"


def _initialisation_claims(generalisation: Result) -> list[Claim]:
    all_rows = generalisation["initialisation"]
    # The paper says that its smaller models did not converge either way.
    rows = [row for row in all_rows if row["hidden"] >= _PAPERS_UNITS] or all_rows

    def errors(start: str) -> str:
        return ", ".join(f"{_percent(row[start])} with {row['hidden']} units" for row in rows)

    def has_bad_run(row: Result, start: str) -> bool:
        best = min(row["short_first"]["low"], row["long_only"]["low"])
        return row[start]["high"] >= max(2 * best, best + 0.01)

    is_crucial = Claim(
        "The start on short sentences is crucial to avoid a bad minimum",
        paper="the initialisation is crucial; it gives no numbers, nor the other methods",
        ours=f"without it the error is {errors('long_only')}; with it, see the next claim",
        holds_if=f"at some size, only a run without it has {_BAD_MINIMUM}",
        held=any(
            has_bad_run(row, "long_only") and not has_bad_run(row, "short_first") for row in rows
        ),
    )
    is_reliable = Claim(
        "A start on short sentences gives consistently good solutions",
        paper="it gives no numbers",
        ours=f"the error is {errors('short_first')}",
        holds_if=f"no such run has {_BAD_MINIMUM}",
        held=not any(has_bad_run(row, "short_first") for row in rows),
    )
    # Models that have learned nothing agree too, so these doubts withhold either verdict.
    doubts = _doubt_of_sweep(generalisation), _doubt_of_seeds(generalisation)
    return [untested(is_crucial, *doubts), untested(is_reliable, *doubts)]


def _doubt_of_sweep(generalisation: Result) -> str:
    largest = generalisation["initialisation"][-1]
    return _doubt_of_training(largest["hidden"], largest["short_first"]["median"])


def _doubt_of_seeds(generalisation: Result) -> str:
    min_seeds = 3
    return "" if len(generalisation["seeds"]) >= min_seeds else f"It needs {min_seeds} seeds"


# Generalisation. There is a row for each split, measure (distance or depth) and size.


def _by_split(generalisation: Result) -> _Rows:
    return {(row["split"], row["measure"], row["hidden"]): row for row in generalisation["rows"]}


def _sizes(rows: _Rows) -> list[int]:
    return sorted({units for _, _, units in rows})


def _nearest_to_the_papers(rows: _Rows) -> int:
    return min(_sizes(rows), key=lambda units: abs(units - _PAPERS_UNITS))


def _generalisation_claims(generalisation: Result) -> list[Claim]:
    rows = _by_split(generalisation)
    small = _nearest_to_the_papers(rows)
    large = max(_sizes(rows))
    of_large = "by 8.1 to 14.3, with many units; it does not say how many, nor for which split"
    claims = []
    for measure, papers_factor in zip(MEASURES, ("5.4", "5.9"), strict=True):
        regular = rows["regular", measure, small]
        claims += [
            _errs_more_out_of_sample(regular, f"by {papers_factor}", min_factor=3),
            _errs_more_out_of_sample(rows["regular", measure, large], of_large, min_factor=4),
            _is_worse_than_regular(rows["random", measure, small], regular),
            _is_worse_than_regular(rows["extrapolation", measure, small], regular),
            _generalises_best_near_10_units(rows, measure),
        ]
    regular_rows = [rows["regular", measure, small] for measure in MEASURES]
    for claim in (_seeds_agree(regular_rows), _best_seed_falls_short(regular_rows)):
        doubts = _doubt_of_splits(*regular_rows), _doubt_of_seeds(generalisation)
        claims.append(untested(claim, *doubts))
    return [unless_in_doubt(claim, _doubt_of_sweep(generalisation)) for claim in claims]


def _doubt_of_splits(*rows: Result) -> str:
    """A model that has not learned its own sample says nothing about generalisation."""
    error = max(row["in_sample"]["median"] for row in rows)
    if 1 - error >= COMPETENT:
        return ""
    return f"The error in sample is {error:.1%}; training must take it to {1 - COMPETENT:.0%}"


def _split_name(row: Result) -> str:
    return f"With {row['hidden']} units, the {row['split']} split by {row['measure']}"


def _errs_more_out_of_sample(row: Result, paper: str, min_factor: int) -> Claim:
    claim = Claim(
        f"{_split_name(row)} multiplies the error out of sample as much as in the paper",
        paper=paper,
        ours=f"by {spread_text(row['ratio'], ',.1f')}. The error out of sample is "
        f"{row['out_of_sample']['median']:.1%}, and a model that trained on those brackets too "
        f"has {row['control']['median']:.1%}",
        holds_if=f"the factor is {min_factor} or more",
        held=row["ratio"]["median"] >= min_factor,
    )
    return untested(claim, _doubt_of_splits(row))


def _is_worse_than_regular(row: Result, regular: Result) -> Claim:
    """Value by value, since a pooled error mostly tells whether the easiest values are held out."""
    errors = row["out_of_sample_curve"]
    regular_errors = regular["out_of_sample_curve"]
    shared = [value for value in errors if value in regular_errors]
    worse = [
        value
        for value in shared
        if errors[value] > _MUCH_WORSE * regular_errors[value] or errors[value] >= _CHANCE
    ]
    claim = Claim(
        f"{_split_name(row)} generalises much worse than the regular one",
        paper="much worse, or not at all",
        ours=f"the error is over {_MUCH_WORSE} times the regular split's, or at least "
        f"{_CHANCE:.0%}, at {len(worse)} of the {len(shared)} {row['measure']}s that both hold out",
        holds_if="that is so at most of them",
        held=len(worse) > len(shared) / 2,
    )
    no_values = "" if shared else "It needs more seeds or test sentences"
    return untested(claim, _doubt_of_splits(row, regular), no_values)


def _generalises_best_near_10_units(rows: _Rows, measure: str) -> Claim:
    min_units = 6
    max_units = 14
    sizes = _sizes(rows)
    errors = {units: rows["regular", measure, units]["out_of_sample"] for units in sizes}
    best = min(sizes, key=lambda units: errors[units]["median"])
    claim = Claim(
        f"Generalisation by {measure} is best near 10 units",
        paper="smaller models do not converge, and larger ones multiply the error far more",
        ours="the regular split's error out of sample is "
        + ", ".join(f"{_percent(errors[units])} with {units} units" for units in sizes)
        + ". The table has its ratio to the error in sample",
        holds_if=f"it is lowest with {min_units} to {max_units} units",
        held=min_units <= best <= max_units,
    )
    has_near = min_units <= _nearest_to_the_papers(rows) <= max_units
    if not has_near or sizes[0] >= min_units or sizes[-1] <= max_units:
        return untested(claim, "It needs a size in that range, and one on each side of it")
    return untested(claim, _doubt_of_splits(rows["regular", measure, best]))


def _seeds_agree(rows: list[Result]) -> Claim:
    max_factor = 2
    errors = {row["measure"]: row["out_of_sample"] for row in rows}
    return Claim(
        f"With {rows[0]['hidden']} units, generalisation hardly depends on the initial weights",
        paper="100 runs are consistent; it does not say of which size",
        ours="the regular split's error out of sample is "
        + " and ".join(f"{_percent(error)} by {measure}" for measure, error in errors.items()),
        holds_if=f"no seed has over {max_factor} times the error of another",
        held=all(error["high"] <= max_factor * error["low"] for error in errors.values()),
    )


def _best_seed_falls_short(rows: list[Result]) -> Claim:
    min_share = 0.9
    shares = {row["measure"]: row["in_sample_beats_best"] for row in rows}
    return Claim(
        "The best run out of sample is worse than almost every run in sample",
        paper="over 100 runs, which is a harder test than over fewer",
        ours=f"with {rows[0]['hidden']} units and the regular split, the share of runs that do "
        "better in sample is "
        + " and ".join(f"{share:.0%} by {measure}" for measure, share in shares.items()),
        holds_if=f"both are {min_share:.0%} or more",
        held=min(shares.values()) >= min_share,
    )


# Our own tests. Some brackets are hard for any model, so these compare a split with its control.


def _control_findings(generalisation: Result) -> list[Claim]:
    rows = _by_split(generalisation)
    small = _nearest_to_the_papers(rows)
    large = max(_sizes(rows))
    tests = [("regular", small), ("regular", large), ("random", small), ("extrapolation", small)]
    findings = []
    for split, units in dict.fromkeys(tests):
        factors = {m: rows[split, m, units]["ratio_to_control"] for m in MEASURES}
        finding = Finding(
            f"With {units} units, the {split} split errs more than its control",
            paper="it has no control",
            ours="a factor of "
            + " and ".join(f"{spread_text(f, ',.1f')} by {m}" for m, f in factors.items()),
            holds_if=f"both are {_MIN_TIMES_CONTROL} or more",
            held=all(factor["median"] >= _MIN_TIMES_CONTROL for factor in factors.values()),
        )
        findings.append(unless_in_doubt(finding, _doubt_of_sweep(generalisation)))
    return findings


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
    return Finding(
        "Attention generalises where recurrence does not",
        paper="it does not test this",
        ours=f"the LSTM has {_MIN_TIMES_CONTROL} times its control's error or more in "
        f"{len(lstm_fails)} splits, and the transformer stays under that in {wins} of them",
        holds_if="the transformer does so in most of them",
        held=wins > len(lstm_fails) / 2 if lstm_fails else None,
    )


# What the state holds


def _decoder_claims(row: Result) -> list[Claim]:
    doubt = _doubt_of_training(row["hidden"], row["error"]["median"], most=_ERROR_OF_20_UNITS)
    weak_decoder = _doubt_of_decoder(row)
    return [
        unless_in_doubt(_forgets_what_is_irrelevant(row), doubt, weak_decoder),
        # A decoder that reads nothing would be at chance too.
        untested(_tenth_last_is_lost(row), doubt, weak_decoder),
        unless_in_doubt(_state_holds_the_depth(row), doubt),
    ]


def _doubt_of_decoder(row: Result) -> str:
    """The positive control: a state surely holds the type of a bracket that has just opened."""
    max_error = 0.02
    error = row["relevant"]["1"]["median"]
    if error <= max_error:
        return ""
    return f"The decoder misses {error:.1%} of the brackets just opened, and needs more steps"


def _tenth_last_is_lost(row: Result) -> Claim:
    error = row["irrelevant"]["10"]
    return Claim(
        "An irrelevant tenth-last character cannot be recovered",
        paper="the decoder's error nears 50% as k nears 10",
        ours=f"its error is {spread_text(error, '.1f', scale=100)}%",
        holds_if=f"that is {_CHANCE:.0%} or more",
        held=error["median"] >= _CHANCE,
    )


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
