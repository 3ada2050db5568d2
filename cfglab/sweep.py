"""Many runs as one table: a row for each way to train, with its seeds together.

rows = pool([Scored(result, asdict(config)), ...])
for row in rows:
    print(row.settings, row.spread("kl"))
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cfglab.config import MAY_CHANGE
from cfglab.intervals import Interval, Spread, spread

# The seeds of one row may differ in these. `held_out` follows the model's cost, unless it is given.
_NOT_SETTINGS = ("seed", "held_out", *MAY_CHANGE)


class Measure(NamedTuple):
    value: float
    interval: Interval | None  # 95%, over the strings


@dataclass(frozen=True)
class Scored:
    result: dict[str, Any]  # as in evaluate.json
    training: dict[str, Any]  # the run's settings

    @property
    def record(self) -> dict[str, Any]:
        return self.result["record"]

    @property
    def measures(self) -> dict[str, Measure]:
        """Its scores, by the names of their columns."""
        result = self.result
        ngram = result["baselines"]["ngram"]
        found = {
            "kl": Measure(result["kl"], result["kl_interval"]),
            "ngram_kl": Measure(ngram["kl"], ngram["kl_interval"]),
        }
        for test in result["completions"]:
            is_first_cut = test["cut"] == result["completions"][0]["cut"]
            name = "accuracy" if is_first_cut else "prompted_accuracy"
            if test["temperature"] != 1:
                name += f"_t{test['temperature']:g}"
            found[name] = Measure(test["accuracy"], test["accuracy_interval"])
        for name in ("entropy_bits", "true_entropy_bits"):
            if name in result:
                found[name] = Measure(result[name], result[f"{name}_interval"])
        return found


@dataclass(frozen=True)
class Row:
    settings: dict[str, Any]  # only those in which the rows differ
    runs: list[Scored]  # one for each seed

    def spread(self, measure: str) -> Spread:
        return spread(run.measures[measure].value for run in self.runs)


def pool(scored: Sequence[Scored]) -> list[Row]:
    """The rows, in the order of their settings. A copy of a run is left out."""
    pools: dict[str, list[Scored]] = defaultdict(list)
    settings_of_pool = {}
    for run in scored:
        settings = _settings(run, scored)
        same_seed = [x for x in pools[repr(settings)] if x.training["seed"] == run.training["seed"]]
        if same_seed:
            # It is no further seed. If its weights are new too, the code or the machine differed.
            settings["weights"] = run.record["identity"]
            if same_seed[0].record["identity"] == settings["weights"] or pools[repr(settings)]:
                continue
        pools[repr(settings)].append(run)
        settings_of_pool[repr(settings)] = settings

    names = columns(list(settings_of_pool.values()))
    rows = [
        Row({name: settings[name] for name in names}, pools[key])
        for key, settings in settings_of_pool.items()
    ]
    return sorted(rows, key=lambda row: [in_order(value) for value in row.settings.values()])


def _settings(run: Scored, everyone: Sequence[Scored]) -> dict[str, Any]:
    """What the seeds of one row share."""
    settings = {name: value for name, value in run.training.items() if name not in _NOT_SETTINGS}
    return settings | {
        "data": grammar_name(run, everyone),
        "stopped_at": None if run.record["finished"] else run.result["step"],
        "weights": None,
    }


def grammar_name(run: Scored, everyone: Sequence[Scored]) -> str:
    """The grammar that it was trained on, which is known by its rules, whatever it was called."""
    names = {other.record["grammar"]: other.training["data"] for other in reversed(everyone)}
    digest = run.record["grammar"]
    name = names[digest]
    is_shared = list(names.values()).count(name) > 1
    return f"{name} (rules {digest[:6]})" if is_shared else name


def columns(settings: Sequence[dict[str, Any]]) -> list[str]:
    """The settings that are not the same in all of these."""
    names = [name for name in settings[0] if name not in _NOT_SETTINGS]
    names = [name for name in names if _count(each[name] for each in settings) > 1]
    if "layer" in names and "pos" in names and follows(settings, "layer", "pos"):
        names.remove("layer")  # pos names the layer's class, which is enough
    return names


def follows(settings: Sequence[dict[str, Any]], name: str, leader: str) -> bool:
    """Whether one setting is decided by another, as heads may be by dim."""
    pairs = _count((each[leader], each[name]) for each in settings)
    return pairs == _count(each[leader] for each in settings)


def _count(values: Iterable[Any]) -> int:
    return len(set(map(repr, values)))


def in_order(value: Any) -> tuple[bool, Any]:
    """A key that sorts a setting's values, with "unset" first."""
    return value is not None, value
