"""Every verdict rule on each side of its threshold, and the page. The results are made up."""

import json
import os
import re
import shutil
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from conftest import script

from cfglab import grammar, plots, runs
from cfglab.cli import InputError
from cfglab.reproduce import experiments, report
from cfglab.reproduce.claims import Claim

# Made-up results, in which every claim holds

SMOKE = experiments.SCALES["smoke"]
SCALE = replace(
    SMOKE,
    masked=[f"{SMOKE.masked[0]} --steps 150"],  # as much training as the GPT
    grammars=["mini", "demo3f"],
    seeds=2,
    uniform=[("abs", 4, 40), ("abs", 4, 48), ("uni", 8, 40), ("uni", 8, 48)],
    robust=[
        experiments.RobustGrid(SMOKE.compared, gammas=[0.1, 0.5, 1], samples=4),
        experiments.RobustGrid(f"{SMOKE.compared} --data cfg3b", gammas=[0.5], samples=4),
    ],
    families=[f"{SMOKE.compared} --data cfg8a --pos {pos}" for pos in ("rot", "abs")],
    finite=[f"{SMOKE.finite[0]} --pos {pos}" for pos in ("abs", "rot")],
    sizes=[(1, 2, 16), (2, 2, 16)],
)
KL = {"rel": 0.001, "rot": 0.002, "pos": 0.003, "uni": 0.004, "abs": 0.005}
LEVELS = "23456"


def measured(name, value):
    return {name: value, f"{name}_interval": [0.98 * value, 1.01 * value]}


def seeds(median):
    return {"median": median, "low": 0.5 * median, "high": 2 * median}


def evaluate_result(config, data):
    accuracy = 0.1 if data == "cfg3f" or (data, config.pos) == ("demo3f", "abs") else 1.0
    expansions = [(990, 1000), (100, 100), (9, 99)]  # the model's, and the grammar's
    result = {
        "data": data,
        "pos": config.pos,
        "parameters": 12 * config.layers * config.dim**2,
        **measured("accuracy", accuracy),
        **measured("kl", KL[config.pos]),
        **measured("entropy_bits", 101.0),
        **measured("true_entropy_bits", 100.0),
        "completions": [{"cut": cut, **measured("accuracy", accuracy)} for cut in (0, 15)],
        "diversity_samples": 1000,
        "diversity": [{"model": {"distinct": a}, "truth": {"distinct": b}} for a, b in expansions],
        "marginal_gap": 0.06,
        "marginal_gap_by_chance": 0.05,
    }
    return result | ({"embeddings": {"grouping": 0.9}} if config.implicit else {})


def probe_result(config, data):
    result, intervals = {}, {}
    trained = 0.6 if config.objective == "masked" else 1.0
    metrics = ["ancestors", "ancestors_at_ends", "boundaries"]
    for metric in [*metrics, "boundary_precision", "boundary_recall"]:
        for key, score in [(metric, trained), (f"untrained_{metric}", 0.5), (f"ideal_{metric}", 1)]:
            masks = ["full", "tridiagonal", "diagonal"]
            result[key] = dict.fromkeys(masks, dict.fromkeys(LEVELS, score))
            intervals[key] = dict.fromkeys(masks, dict.fromkeys(LEVELS, [score - 0.02, score]))
    if config.objective == "masked":  # it has the low levels
        result["ancestors_at_ends"]["diagonal"] = dict.fromkeys(LEVELS, 1.0) | {"2": 0.6, "3": 0.6}
    for key in [
        "majority_ancestors",
        "majority_ancestors_at_ends",
        "majority_boundaries",
        "ceiling",
    ]:
        result[key] = dict.fromkeys(LEVELS, 0.4)
        intervals[key] = dict.fromkeys(LEVELS, [0.37, 0.43])
    settings = {"heads": 8, "dim": 32, "steps": 5, "batch_size": 8, "samples": 10}
    # The levels arrive from the lowest up: NT6 at 0, NT5 and NT4 at 1, and the others at 2.
    scores = {"0": [0.4, 0.4, 0.4, 0.4, 1], "1": [0.4, 0.4, 1, 1, 1], "2": [1] * 5}
    sweep = {n: {"ancestors": dict(zip(LEVELS, row, strict=True))} for n, row in scores.items()}
    sweeps = {"layers": sweep, "snapshots": sweep}
    return result | sweeps | {"data": data, "intervals": intervals, "settings": settings}


def attention_stats_result(config, data):
    """Two heads and five levels. They peak where the paper says, except on the top level."""
    by_head = {
        "by_distance": np.zeros((1, 2, 5)),
        "beyond": np.zeros((1, 2, 5)),
        "to_ends": np.zeros((1, 2, 5, 5)),
        "ends_to_ends": np.zeros((1, 2, 5, 3, 3)),
        "adjacent_ends": np.zeros((1, 2, 5, 5, 12)),
    }
    claimed = np.array([-1, 1, 1, 1, 1])  # by level
    by_head["to_ends"][..., 2] = claimed
    by_head["ends_to_ends"][..., 1, 1] = claimed
    by_head["adjacent_ends"][..., 1] = claimed
    by_head["adjacent_ends"][..., 1, 1, 1] = -1  # which leaves 19 of the 25 pairs of levels
    by_head = {name: values.tolist() for name, values in by_head.items()}
    findings = {"least_median_distance": 2.0, "greatest_median_distance": 50.0}
    return {
        "samples": 10,
        "findings": findings,
        "intervals": {key: [value, value] for key, value in findings.items()},
        "by_head": by_head,
        "ideal": by_head,
        "ends_to_other_ends": by_head["ends_to_ends"],
    }


def robust_result(config, data):
    gamma = 0.0 if config.perturb == "none" else config.gamma
    accuracy = {
        "none": {"0.1": 1.0, "0.2": 1.0, "1": 1 - gamma},
        "clean": {"0.1": 1.0, "0.2": 1.0, "1": 1.0},
        "corrupted": {"0.1": 0.8 if gamma else 0.0, "0.2": 0.5, "1": 0.0},
    }
    intervals = {p: {t: [a, a] for t, a in row.items()} for p, row in accuracy.items()}
    scores = {"accuracy": accuracy, "accuracy_interval": intervals, "samples": 4, "cut": 50}
    for key, count in [("impossible", 0), ("unfinished", 0), ("scored", 4)]:
        scores[key] = {prompt: dict.fromkeys(row, count) for prompt, row in accuracy.items()}
    learner = scores if data == "demo" else None
    return scores | {"data": data, "perturb": config.perturb, "gamma": gamma, "learner": learner}


def split_rows(models):
    """For each split and measure, a row for each (model, units, times the control's error)."""
    return [
        {"model": model, "hidden": units, "parameters": 99, "split": split, "measure": measure}
        | {"in_sample": seeds(0.01), "control": seeds(0.1), "in_sample_beats_best": 1.0}
        | {"out_of_sample": close_seeds(0.125 if units == 10 else 0.25)}
        | {"ratio": seeds(8.0 if split == "regular" else 99.0)}
        | {"ratio_to_control": seeds(times_control)}
        | {"out_of_sample_curve": CURVES[split == "regular"]}
        for measure in ("distance", "depth")
        for split in ("regular", "random", "extrapolation")
        for model, units, times_control in models
    ]


def close_seeds(median):
    return {"median": median, "low": median, "high": 1.1 * median}


# Errors out of sample: a split that is worse at two of three shared values, and the regular one.
CURVES = [{"2": 0.4, "4": 0.4, "8": 0.4, "12": 0.4}, {"4": 0.125, "8": 0.125, "12": 0.4}]


def dyck_results():
    about = {"steps": 10, "sentences": 400, "test_sentences": 50, "depth_from": "clause"}
    sweep = about | {"seeds": [100, 101, 102]}
    units = (13, 14, 20, 26, 27, 50)
    sizes = {"error": {str(n): seeds(0.005 if n >= 20 else 0.1) for n in units}}
    for measure in ("distance", "depth"):
        sizes[f"units_by_{measure}"] = {str(i): seeds(n) for i, n in enumerate(units)}
        sizes[f"growth_with_{measure}"] = {"exponential": 0.99, "power_law": 0.875}
        sizes[f"growth_by_seed_with_{measure}"] = [sizes[f"growth_with_{measure}"]] * 3
    decoders = {
        "hidden": 20,
        "error": seeds(0.008),
        "relevant": {"1": seeds(0.0), "4": seeds(0.0625)},
        "irrelevant": {"4": seeds(0.5), "10": seeds(0.5)},
        "depth_error": seeds(0.5),
        "depth_error_of_constant": seeds(3.0),
    }
    lstms = [("lstm", units, 5.0) for units in (4, 10, 50)]
    starts = [
        {"hidden": 4, "short_first": seeds(0.1), "long_only": seeds(0.1)},
        {"hidden": 10, "short_first": close_seeds(0.03), "long_only": close_seeds(0.03)},
        {"hidden": 50, "short_first": close_seeds(0.002), "long_only": close_seeds(0.2)},
    ]
    return {
        "dyck": about | {"hidden": 50, "seed": 0} | measured("error", 0.001),
        "dyck_sizes": sweep | sizes,
        "dyck_generalisation": sweep | {"rows": split_rows(lstms), "initialisation": starts},
        "dyck_decoders": sweep | {"rows": [decoders]},
        "dyck_transformer": sweep | {"rows": split_rows([lstms[2], ("transformer", 32, 1.0)])},
    }


def errors_result(config, data):
    group = {"share": 0.5, "kl_part": 0.5, "impossible_part": 0.5, "kl_mean": 3.0}
    totals = {"samples": 10, "kl": 1.0, "impossible": 1.0, "snapshots": [{}]}
    totals["by_position"] = {"0-9": group}
    learned_at = {"NT1": 400, "NT2": 200, "NT3": 100}
    return totals | {"by_level": {"NT2": group, "NT3": group}, "learned_at": learned_at}


def beliefs_result(config, data):
    def scores(r2):
        return {
            level: {"r2": r2, "r2_interval": [r2 - 0.01, r2 + 0.01]} for level in ("NT2", "NT3")
        }

    maps = {"layers": [scores(0.1), scores(0.95)], "untrained_layers": [scores(0.2)]}
    baselines = {"last_tokens": scores(0.3), "next_token": scores(0.4)}
    return maps | baselines | {"samples": 10, "fit_samples": 10}


def patching_result(config, data):
    scores = {"pairs": 5, "whole": False, "identical_twins": 2}
    scores["second_string"] = measured("effect", 1.0)
    layers = range(2)  # the embeddings, and one block
    scores["last_token"] = [{"effect": 0.9, "effect_interval": [0.8, 1.0]} for _ in layers]
    for control in ("other_position", "same_nonterminal", "untrained"):
        scores[control] = [measured("effect", 0.1) for _ in layers]
    return {"levels": {"NT2": scores, "NT3": scores}}


RESULT_OF = {
    "errors": errors_result,
    "beliefs": beliefs_result,
    "patching": patching_result,
    "evaluate": evaluate_result,
    "probe": probe_result,
    "attention_stats": attention_stats_result,
    "robust": robust_result,
}


def write_results(root, jobs):
    """A folder for each job, with no checkpoints or figures. Returns each group's folders."""
    folders, demo = defaultdict(list), asdict(grammar.load("demo"))

    def write(folder, files):
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (folder / name).write_text(json.dumps(value))

    for job in jobs:
        config, folder = job.config, root / job.name
        data = config.data + (f"-implicit{config.implicit}" if config.implicit else "")
        files = {
            "config.json": {"cfglab_format": 1, "config": asdict(config)},
            "grammar.json": demo | {"name": data},
            "log.jsonl": {"step": config.steps, "tokens": 2_000_000, "kl": KL[config.pos]},
            "train.json": {"step": config.steps},
        }
        for analysis, *_ in map(str.split, job.scripts):
            about = {"run": str(folder), "step": config.steps}
            files[f"{analysis}.json"] = about | RESULT_OF[analysis](config, data)
        write(folder, files)
        folders[job.group].append(folder)
    write(root / "dyck", {f"{name}.json": result for name, result in dyck_results().items()})
    return dict(folders, lstm=[root / "dyck"])


class Results:
    """The made-up folders. A test changes their files, and the fixture puts them back."""

    def __init__(self, folders, figures):
        self.folders, self.figures, self.originals = folders, figures, {}

    def files(self, pattern):
        """The files of "group/part of a folder's name/file name"; the name is without .json."""
        group, part, name = pattern.split("/")
        paths = [f / f"{name}.json" for f in self.folders[group] if re.search(part, f.name)]
        assert paths, pattern
        for path in paths:
            self.originals.setdefault(path, path.read_bytes())
        return paths

    def set(self, pattern, keys, value):
        """Put the value at a path of keys, such as "completions 1 accuracy"."""
        for path in self.files(pattern):
            inner = result = json.loads(path.read_text())
            *way, last = keys.split()
            for key in way:
                inner = inner[int(key) if isinstance(inner, list) else key]
            assert isinstance(inner, list) or last in inner, keys
            inner[int(last) if isinstance(inner, list) else last] = value
            path.write_text(json.dumps(result))

    def claims(self, section):
        parts = report.SECTIONS[section].write(self.folders, self.figures)
        return [part for part in parts if isinstance(part, Claim)]

    def claim(self, section, words):
        (claim,) = [claim for claim in self.claims(section) if re.search(words, claim.text)]
        return claim

    def page(self, preset="laptop", **options):
        return report.write(self.figures, preset, self.folders, **options).read_text("utf-8")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_results(tmp_path_factory.mktemp("runs"), experiments.jobs(SCALE, "trees"))


@pytest.fixture
def results(folders, tmp_path, monkeypatch):
    for drawing in ("lines", "heat_maps"):  # drawing would take most of the time
        monkeypatch.setattr(plots, drawing, lambda path, *args, **options: path.touch())
    yield (results := Results(folders, tmp_path))
    for path, content in results.originals.items():
        path.write_bytes(content)


# The rules. For each section and claim: the files and the number in them that a case changes, a
# value at which the claim just holds, and one at which it just does not.

GPT = "inside//evaluate"
PROBE = "inside//probe"
ATTENTION = "inside//attention_stats"
CLEAN = "robust/^demo-.*steps-seed/robust"
PERTURBED = "robust/^demo-.*(random|deterministic)/robust"
SIZES = "lstm//dyck_sizes"
SPLITS = "lstm//dyck_generalisation"  # its rows: 2 measures, of 3 splits, of 4, 10 and 50 units
DECODERS = "lstm//dyck_decoders"
MASKED_SCORES = [dict.fromkeys(LEVELS, 1.0) | {"3": score, "5": 0.96} for score in (0.949, 0.951)]
THRESHOLDS = {
    ("1", "writes valid strings"): [
        (GPT, "accuracy", 0.9, 0.899),
        (GPT, "completions 1 accuracy", 0.9, 0.899),
    ],
    ("figure4", "beat absolute ones"): [
        ("kinds/demo3f-rel/evaluate", "kl", 0.0049, 0.005),
        ("kinds/demo3f-abs/evaluate", "kl", 0.0021, 0.002),
    ],
    ("figure4", "pos and uni beat abs"): [
        ("kinds/demo3f-pos/evaluate", "kl", 0.0049, 0.005),
        ("kinds/demo3f-abs/evaluate", "kl", 0.0041, 0.004),
    ],
    ("figure4", "beat pos and uni"): [
        ("kinds/demo3f-rot/evaluate", "kl", 0.0029, 0.003),
        ("kinds/demo3f-uni/evaluate", "kl", 0.0021, 0.002),
    ],
    ("figure4", "finite training set"): [("finite/rot/evaluate", "kl", 0.0049, 0.0051)],
    ("2", "entropy"): [
        (GPT, "entropy_bits", 104.9, 105.1),
        (GPT, "entropy_bits", 95.1, 94.9),
    ],
    ("2", "memorised"): [
        (GPT, "diversity 1 model distinct", 90, 89),
        (GPT, "diversity 2 truth distinct", 99, 100),
    ],
    ("3", "KL"): [(GPT, "kl", 0.0099, 0.01)],
    ("3", "marginals"): [(GPT, "marginal_gap", 0.1, 0.101)],
    ("4", "every ancestor"): [(PROBE, "ancestors full 4", 0.95, 0.949)],
    ("4", "untrained"): [(PROBE, "ancestors full 6", 0.651, 0.649)],
    ("4", "boundaries$"): [(PROBE, "boundaries full 6", 0.95, 0.949)],
    ("4", "later layers"): [(PROBE, "layers 0 ancestors 3", 0.939, 0.941)],
    ("4", "later in training"): [(PROBE, "snapshots 1 ancestors 5", 0.941, 0.939)],
    ("4", "precision"): [
        (PROBE, "boundary_precision full 3", 0.9, 0.899),
        (PROBE, "boundary_recall full 5", 0.9, 0.899),
    ],
    ("5", "which NT"): [(PROBE, "ancestors_at_ends diagonal 2", 0.95, 0.949)],
    ("5", "within one token"): [(PROBE, "ancestors_at_ends tridiagonal 2", 0.95, 0.949)],
    ("5", "boundaries$"): [(PROBE, "boundaries tridiagonal 6", 0.95, 0.949)],
    ("5", "precision"): [
        (PROBE, "boundary_precision tridiagonal 3", 0.9, 0.899),
        (PROBE, "boundary_recall tridiagonal 5", 0.9, 0.899),
    ],
    ("masked", "masked LM"): [("masked//probe", "ancestors_at_ends diagonal", *MASKED_SCORES)],
    ("6", "many scales"): [(ATTENTION, "findings greatest_median_distance", 8, 7)],
    ("6", "absolute"): [("absolute//attention_stats", "findings greatest_median_distance", 8, 7)],
    # One head's cell changes, and the other head's is 1.
    ("7", "NT ends"): [(ATTENTION, "by_head to_ends 0 0 1 2", -0.99, -1.01)],
    ("8", "to NT ends"): [(ATTENTION, "by_head ends_to_ends 0 0 3 1 1", -0.99, -1.01)],
    ("8", "other NT ends"): [(ATTENTION, "ends_to_other_ends 0 0 3 1 1", -0.99, -1.01)],
    ("9", "falls"): [(ATTENTION, "by_head adjacent_ends 0 0 2 2 11", 1.99, 2.01)],
    ("9", "adjacent"): [(ATTENTION, "by_head adjacent_ends 0 0 2 2 2", 1.99, 2.01)],
    ("errors", "bottom up"): [("beyond//errors", "learned_at NT2", 400, None)],
    ("errors", "gather"): [("beyond//errors", "by_level NT2 kl_mean", 2, 1.99)],
    ("beliefs", "any baseline"): [("beyond//beliefs", "last_tokens NT3 r2", 0.949, 0.95)],
    ("beliefs", "nearly all"): [("beyond//beliefs", "layers 1 NT2 r2", 0.9, 0.899)],
    ("patching", "every level"): [("beyond//patching", "levels NT3 untrained 0 effect", 0.79, 0.8)],
    ("patching", "most of"): [("beyond//patching", "levels NT2 last_token 0 effect", 0.75, 0.74)],
    ("10", "about as well"): [
        ("implicit/300-nonuniform/evaluate", "accuracy", 0.9, 0.899),
        ("implicit/90-overlapping-seed/evaluate", "accuracy", 0.9, 0.899),
    ],
    ("10", "embeddings"): [("implicit/300-seed/evaluate", "embeddings grouping", 0.2, 0.199)],
    ("11", "not robust"): [(CLEAN, "accuracy clean 0.1", 0.2, 0.199)],
    ("11", "helps"): [(PERTURBED, "accuracy corrupted 0.1", 0.1, 0.099)],
    ("12", "clean prompt"): [(PERTURBED, "accuracy clean 1", 0.8, 0.799)],
    ("12", "clean mode"): [("robust/^demo-.*nt_random0.5/robust", "accuracy clean 1", 0.85, 0.849)],
    ("12", "corrupted prompt"): [(PERTURBED, "accuracy corrupted 1", 0.2, 0.201)],
    ("12", "no prompt"): [],
    ("13", "needs a low"): [(PERTURBED, "accuracy corrupted 0.1", 0.2, 0.199)],
    ("13", "hardly depends"): [
        ("robust/^demo-.*nt_random0.5/robust", "accuracy corrupted 0.1", 0.7, 0.699),
    ],
    ("G", "Unbalanced"): [("families//evaluate", "accuracy", 0.9, 0.899)],
    ("G", "cfg3f"): [("sizes/cfg3f.*-1x/evaluate", "accuracy", 0.499, 0.5)],
    ("G", "treebank"): [("sizes/trees.*-1x/evaluate", "accuracy", 0.9, 0.899)],
    ("H", "uni beats abs"): [
        ("uniform/uni.*x48/evaluate", "kl", 0.0049, 0.005),
        ("uniform/abs.*x40/evaluate", "kl", 0.0041, 0.004),
    ],
    ("lstm", "few mistakes"): [("lstm//dyck", "error", 0.005, 0.0051)],
    ("lstm", "About 20 units"): [(SIZES, "error 13 median", 0.0101, 0.01)],
    ("lstm", "with distance"): [(SIZES, "growth_with_distance exponential", 0.9375, 0.75)],
    ("lstm", "with depth"): [(SIZES, "growth_with_depth exponential", 0.9375, 0.75)],
    ("lstm", "bad minimum"): [(SPLITS, "initialisation 2 long_only high", 0.0121, 0.0119)],
    ("lstm", "consistently good"): [
        (SPLITS, "initialisation 1 short_first high", 0.059, 0.06),
        (SPLITS, "initialisation 2 short_first high", 0.0119, 0.0121),
    ],
    ("lstm", "10 units, the regular split by distance"): [(SPLITS, "rows 1 ratio median", 3, 2.99)],
    ("lstm", "10 units, the regular split by depth"): [(SPLITS, "rows 10 ratio median", 3, 2.99)],
    ("lstm", "50 units, the regular split by distance"): [(SPLITS, "rows 2 ratio median", 4, 3.99)],
    ("lstm", "50 units, the regular split by depth"): [(SPLITS, "rows 11 ratio median", 4, 3.99)],
    ("lstm", "random split by distance"): [(SPLITS, "rows 4 out_of_sample_curve 4", 0.188, 0.187)],
    ("lstm", "random split by depth"): [
        (SPLITS, "rows 13 out_of_sample_curve", {"12": 0.45}, {"12": 0.449}),
    ],
    ("lstm", "extrapolation split by distance"): [
        (SPLITS, "rows 7 out_of_sample_curve 4", 0.188, 0.187)
    ],
    ("lstm", "extrapolation split by depth"): [
        (SPLITS, "rows 16 out_of_sample_curve 4", 0.188, 0.187)
    ],
    ("lstm", "distance is best"): [(SPLITS, "rows 0 out_of_sample median", 0.126, 0.124)],
    ("lstm", "depth is best"): [(SPLITS, "rows 11 out_of_sample median", 0.126, 0.124)],
    ("lstm", "initial weights"): [(SPLITS, "rows 10 out_of_sample high", 0.25, 0.251)],
    ("lstm", "The best run"): [(SPLITS, "rows 1 in_sample_beats_best", 0.9, 0.89)],
    ("lstm", "10 units, the regular.*control"): [
        (SPLITS, "rows 10 ratio_to_control median", 2, 1.99),
    ],
    ("lstm", "50 units.*control"): [(SPLITS, "rows 2 ratio_to_control median", 2, 1.99)],
    ("lstm", "random.*control"): [(SPLITS, "rows 13 ratio_to_control median", 2, 1.99)],
    ("lstm", "extrapolation.*control"): [(SPLITS, "rows 7 ratio_to_control median", 2, 1.99)],
    ("lstm", "tenth-last"): [(DECODERS, "rows 0 irrelevant 10 median", 0.45, 0.449)],
    ("lstm", "forgets"): [(DECODERS, "rows 0 irrelevant 4 median", 0.3125, 0.312)],
    ("lstm", "holds the depth"): [(DECODERS, "rows 0 depth_error median", 1.5, 1.501)],
    ("lstm", "Attention generalises"): [],
}
# A model that fails one of these has not learned its grammar, so it cannot show a difference.
NEED_TRAINING = ["few mistakes", "writes valid strings", "Unbalanced"]
# The two rules that no single number decides have tests of their own, below.
CASES = [(*claim, *case) for claim, cases in THRESHOLDS.items() for case in cases]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}, {case[1]}: {case[3]}")
def test_a_rule_changes_its_verdict_at_its_threshold(results, case):
    section, words, files, keys, holds, fails = case
    results.set(files, keys, holds)
    assert results.claim(section, words).held is True
    results.set(files, keys, fails)
    assert results.claim(section, words).held is (None if words in NEED_TRAINING else False)


def test_every_claim_has_a_case_and_holds_before_it_is_changed(results):
    for section in report.SECTIONS:
        claims = results.claims(section)
        tested = [results.claim(section, words) for name, words in THRESHOLDS if name == section]
        assert sorted(tested) == sorted(claims)
        assert all(claim.held is True for claim in claims)


@pytest.mark.parametrize(
    ("gap", "held"), [(0.149, True), (0.151, False), (-0.149, True), (-0.151, None)]
)  # too few valid strings may only mean too little training
def test_the_share_of_mistakes_is_within_15_points_of_gamma(results, gap, held):
    for gamma in (0.1, 0.5):  # six of the nine runs, and so the median
        results.set(f"robust/^demo-.*[mc]{gamma}-/robust", "accuracy none 1", 1 - gamma + gap)
    assert results.claim("12", "no prompt").held is held


def test_attention_must_generalise_on_most_splits_where_the_lstm_does_not(results):
    def verdict_after(row, times_control):  # even rows are the LSTM's, and odd the transformer's
        results.set("lstm//dyck_transformer", f"rows {row} ratio_to_control median", times_control)
        return results.claim("lstm", "Attention generalises").held

    verdict_after(1, 9)
    verdict_after(3, 9)
    assert verdict_after(5, 1.99) is True  # four of six
    assert verdict_after(5, 2) is False  # three of six
    assert verdict_after(0, 2) is False
    assert verdict_after(0, 1.99) is True  # three of five
    assert [verdict_after(row, 1) for row in (2, 4, 6, 8, 10)] == [True] * 4 + [None]


@pytest.mark.parametrize(
    ("fewest", "held"), [(13, False), (14, True), (26, True), (27, False), (99, False)]
)
def test_one_percent_error_takes_14_to_26_units(results, fewest, held):
    for units in (13, 14, 20, 26, 27):
        results.set(SIZES, f"error {units} median", 0.01 if units >= fewest else 0.0101)
    assert results.claim("lstm", "About 20 units").held is held


def test_the_page_says_whether_the_lstms_seeds_are_fresh(results):
    assert "fresh seeds, from 100 on" in results.page()
    results.set(SIZES, "seeds", [9, 10])
    assert "not a fresh test" in results.page()


@pytest.mark.parametrize(("section", "mask"), [("4", "full"), ("5", "tridiagonal")])
def test_an_accurate_probe_that_misses_the_rare_ends_has_not_found_them(results, section, mask):
    results.set(PROBE, "majority_boundaries 2", 0.99)
    for score, held in [(0.9951, True), (0.9949, False)]:
        results.set(PROBE, f"boundaries {mask} 2", score)
        assert results.claim(section, "boundaries$").held is held
    results.set(PROBE, f"ideal_boundaries {mask} 2", 0.9949)
    assert results.claim(section, "boundaries$").held is None


def test_absolute_positions_differ_only_if_they_learned_the_grammar(results):
    results.set("absolute//attention_stats", "findings greatest_median_distance", 7)
    results.set("absolute//evaluate", "accuracy", 0.899)
    assert results.claim("6", "absolute").held is None


def test_a_median_distance_of_zero_counts_as_one(results):
    results.set(ATTENTION, "findings least_median_distance", 0)
    for greatest, held in [(4, True), (3, False)]:
        results.set(ATTENTION, "findings greatest_median_distance", greatest)
        assert results.claim("6", "many scales").held is held


@pytest.mark.parametrize(
    ("section", "words", "files", "keys", "value"),
    [
        ("figure4", "absolute ones", "kinds/mini-rel/evaluate", "kl", 9),  # the easier grammar
        ("G", "Unbalanced", "families/rot/evaluate", "accuracy", 0),  # not the grammar's best run
        ("G", "cfg3f", "sizes/cfg3f.*-2x/evaluate", "accuracy", 1),  # not the smallest model
        ("11", "helps", "robust/^demo-.*-t_random/robust", "accuracy corrupted 0.1", -9),  # median
        ("11", "not robust", "robust/cfg3b/robust", "accuracy clean 0.1", 0),  # the second grid
        ("11", "not robust", CLEAN, "learner accuracy clean 0.1", 0),
        ("12", "clean prompt", "robust/^demo-.*(random0.1|[mc]1)-/robust", "accuracy clean 1", 0),
    ],
)
def test_what_a_rule_leaves_out_does_not_decide_it(results, section, words, files, keys, value):
    results.set(files, keys, value)
    assert results.claim(section, words).held is True


@pytest.mark.parametrize(
    ("section", "words", "files", "keys", "judged", "unjudged"),
    [
        (
            "2",
            "memorised",
            GPT,
            "diversity",
            [{"model": {"distinct": 1}, "truth": {"distinct": 100}}],
            [],
        ),
        ("2", "entropy", GPT, "accuracy", 0.9, 0.899),
        ("3", "KL", GPT, "accuracy", 0.9, 0.899),
        ("4", "later layers", PROBE, "majority_ancestors 2", 0.899, 0.901),
        ("masked", "masked LM", "masked//config", "config steps", 150, 149),
        ("masked", "masked LM", "masked//probe", "ancestors_at_ends diagonal 6", 0.951, 0.949),
        ("masked", "masked LM", "masked//probe", "ancestors_at_ends diagonal 4", 0.951, 0.949),
        ("masked", "masked LM", PROBE, "ancestors_at_ends diagonal 3", 0.651, 0.649),
        ("figure4", "beat absolute ones", "kinds/demo3f-rel.*seed1/evaluate", "kl", 0.0049, 0.005),
        ("figure4", "beat absolute ones", "kinds/demo3f-abs.*seed0/evaluate", "kl", 0.0021, 0.002),
        ("figure4", "beat pos", "kinds/demo3f-rot.*seed0/evaluate", "kl", 0.0029, 0.009),
        ("figure4", "beat pos", "kinds/demo3f-abs/evaluate", "accuracy", 0.899, 0.9),
        ("figure4", "beat pos", "kinds/demo3f-[^a]/evaluate", "accuracy", 0.9, 0.899),
        ("H", "uni beats", "uniform/uni/evaluate", "accuracy", 0.9, 0.899),
        ("10", "about as well", "implicit/steps-seed/evaluate", "accuracy", 0.9, 0.899),
        ("11", "helps", CLEAN, "accuracy none 1", 0.9, 0.899),
        ("13", "hardly depends", CLEAN, "accuracy none 1", 0.9, 0.899),
        ("12", "corrupted prompt", PERTURBED, "accuracy none 0.1", 0.9, 0.899),
        (
            "lstm",
            "with depth",
            SIZES,
            "growth_with_depth",
            {"exponential": 0, "power_law": 1},
            None,
        ),
        ("lstm", "with depth", SIZES, "growth_with_depth exponential", 0.9375, 0.937),
        ("lstm", "with depth", SIZES, "growth_with_depth exponential", 0.75, 0.751),
        ("lstm", "with depth", SIZES, "growth_by_seed_with_depth 1 exponential", 0.88, 0.87),
        ("lstm", "random split by depth", SPLITS, "rows 13 in_sample median", 0.099, 0.101),
        ("lstm", "consistently", SPLITS, "initialisation 2 short_first median", 0.005, 0.0051),
        ("lstm", "The best run", SPLITS, "seeds", [0, 1, 2], [0, 1]),
        ("lstm", "tenth-last", DECODERS, "rows 0 relevant 1 median", 0.02, 0.021),
    ],
)
def test_runs_that_cannot_decide_give_no_verdict(
    results, section, words, files, keys, judged, unjudged
):
    results.set(files, keys, judged)
    assert results.claim(section, words).held is not None
    results.set(files, keys, unjudged)
    assert results.claim(section, words).held is None


@pytest.mark.parametrize(
    ("section", "words", "files", "keys", "doubtful"),
    [
        ("3", "marginals", GPT, "accuracy", 0.899),
        ("masked", "masked LM", PROBE, "ideal_ancestors_at_ends diagonal 2", 0.949),
        ("patching", "every level", "beyond//patching", "levels NT3 second_string effect", 0.74),
        ("patching", "most of", "beyond//patching", "levels NT2 second_string effect", 0.74),
        ("4", "every ancestor", GPT, "accuracy", 0.899),
        ("4", "every ancestor", PROBE, "ideal_ancestors full 2", 0.949),
        ("5", "which NT", PROBE, "ideal_ancestors_at_ends diagonal 6", 0.949),
        ("7", "NT ends", GPT, "accuracy", 0.899),
        ("7", "NT ends", ATTENTION, "ideal to_ends 0 0 2 2", -9),
        ("11", "not robust", CLEAN, "cut", 49),
        ("11", "helps", "robust/^demo-.*-t_random1/robust", "accuracy none 0.1", 0.899),
        ("12", "clean prompt", "robust/^demo-.*-t_random0.5/robust", "accuracy none 1", 0.449),
        ("12", "clean mode", "robust/^demo-.*nt_random0.5/robust", "accuracy none 1", 0.449),
        ("13", "needs a low", "robust/^demo-.*-t_random1/robust", "accuracy none 0.1", 0.899),
        ("13", "hardly depends", "robust/^demo-.*-t_random1/robust", "accuracy none 0.1", 0.899),
        ("lstm", "About 20 units", SIZES, "error 50 median", 0.0051),
        ("lstm", "with depth", SIZES, "error 50 median", 0.0051),
        ("lstm", "depth is best", SPLITS, "initialisation 2 short_first median", 0.0051),
        ("lstm", "forgets", DECODERS, "rows 0 error median", 0.0101),
    ],
)
def test_only_a_competent_model_and_a_sound_method_can_differ(
    results, section, words, files, keys, doubtful
):
    failing_files, failing_keys, holds, fails = THRESHOLDS[section, words][0]
    results.set(files, keys, doubtful)
    results.set(failing_files, failing_keys, fails)
    assert results.claim(section, words).held is None
    results.set(failing_files, failing_keys, holds)
    assert results.claim(section, words).held is True


def test_the_evidence_is_what_the_results_hold(results):
    results.set(PROBE, "ancestors full 3", 0.985)
    assert results.claim("4", "every ancestor").ours == "at worst 98.5 ±1.5% on NT3"
    assert "at 3 of 4 levels. Taken alone, 2 of 2" in results.claim("8", "to NT ends").ours
    assert "at 19 of 25 pairs of levels" in results.claim("9", "falls").ours
    assert results.claim("4", "later layers").ours.startswith("NT6 at layer 0, NT5 at layer 1")
    results.set(CLEAN, "learner accuracy clean 0.1", 0.1)
    claim = results.claim("11", "not robust")
    assert claim.ours.endswith(
        ": 100. For the perfect learner: 10. On cfg3b, which is not judged: 100"
    )
    assert claim.holds_if == "that is 20 or more, which the perfect learner misses"


def test_the_perfect_learner_is_not_compared_on_prompts_that_its_data_cannot_contain(results):
    results.set(CLEAN, "learner impossible corrupted 1", 3)
    claim = results.claim("11", "not robust")
    assert "The perfect learner is undefined" in claim.ours and claim.held is True
    assert "For the perfect learner: 100" in results.claim("12", "clean prompt").ours
    assert "| clean | 3 | 4 |" in results.page()


# The page


def section_of(page, heading):
    (text,) = [text for text in page.split("\n## ") if text.startswith(heading)]
    return text


def test_one_model_that_has_learned_is_enough_to_refute_the_clean_mode(results):
    results.set("robust/^demo-.*nt_.*0.5/robust", "accuracy clean 1", 0.7)
    results.set("robust/^demo-.*nt_deterministic0.5/robust", "accuracy none 1", 0.4)
    claim = results.claim("12", "clean mode")
    assert claim.held is False
    assert claim.ours.endswith("have learned: 70% under nt_random 0.5")


def test_short_continued_runs_cannot_show_that_gamma_matters(results):
    results.set("robust/^demo-.*-t_random0.1/robust", "accuracy corrupted 0.1", 0.6)
    assert results.claim("13", "hardly depends").held is False
    results.set("robust/^demo-.*-t_random0.1/config", "config init_from", "runs/clean")
    assert results.claim("13", "hardly depends").held is None


def test_the_opening_sums_up_a_section_in_which_many_claims_differ():
    claims = [Claim(f"Claim {n}", "", "", "", held=n == 0) for n in range(5)]
    assert len(report._differing("lstm", claims[:4])) == 3
    (line,) = report._differing("lstm", claims)
    assert line.startswith("- Claim 1. ")
    assert line.endswith("3 more of that section's 5 claims differ too.")


def test_the_page_counts_its_verdicts_and_a_cell_holds_one_number(results):
    results.set(GPT, "kl", 0.5)
    page = results.page()
    assert "| Result 3: the distribution | 1 | 1 | 0 |" in page
    assert "The KL divergence from the grammar is small: **differs**." in page
    assert "- The KL divergence from the grammar is small. ([Result 3](#result-3-the-" in page
    assert page.count("**shown**") + page.count("**yes**") == len(THRESHOLDS) - 1
    assert "**shown**" not in results.page("smoke")

    one_number = r"(N( ±N| \(N to N\))?)?".replace("N", r"-?[\d,.]+")  # with its uncertainty
    committed = Path(report.__file__).with_name("docs") / "results/report.md"
    for text in (page, committed.read_text("utf-8")):
        for rows in re.findall(r"^\|---.*\n((?:\|.*\n)+)", text, re.MULTILINE):
            cells = [cell for row in rows.splitlines() for cell in row.split("|")[2:]]
            assert all(re.fullmatch(one_number, cell.strip()) for cell in cells), rows


def test_the_committed_page_is_what_the_committed_results_give(tmp_path):
    committed = Path(report.__file__).with_name("docs") / "results"
    copy = shutil.copytree(committed, tmp_path / "results", ignore=shutil.ignore_patterns("*.pt"))
    script("reproduce", "--page_only --out", copy)
    page = (copy / "report.md").read_text("utf-8")
    assert page == (committed / "report.md").read_text("utf-8")
    assert "**Incomplete" not in page and "is missing" not in page
    assert sorted(os.listdir(copy / "figures")) == sorted(os.listdir(committed / "figures"))


def test_the_committed_results_are_of_the_shipped_reference_model():
    job = experiments.jobs(experiments.SCALES["laptop"])[0]
    folder = Path(report.__file__).with_name("docs") / "results/runs/laptop" / job.name
    shipped = runs.load("reference")
    assert shipped.config == job.config
    assert (shipped.folder / "best.pt").stat().st_size < 3_000_000
    for name in ("evaluate", "probe", "attention_stats", "errors", "beliefs", "patching"):
        assert runs.read_json(folder / f"{name}.json")["record"]["identity"] == shipped.identity


def test_a_section_is_not_run_only_if_none_of_its_runs_was_begun(results, tmp_path):
    results.folders = results.folders | {"uniform": [tmp_path / "a", tmp_path / "b"]}
    assert "Not run yet" in section_of(results.page(), "Appendix H")
    (tmp_path / "b").mkdir()  # as after a training that failed at once
    page = results.page()
    assert "Not run yet" not in page and "`b/evaluate.json`: it is missing" in page


@pytest.mark.parametrize("name", report.SECTIONS)
def test_a_missing_result_is_named_and_spoils_only_the_sections_that_read_it(results, name):
    section = report.SECTIONS[name]
    path = results.files(f"{section.groups[-1]}//{section.results[-1]}")[-1]
    path.unlink()
    page = results.page()  # a section that reads more than it declares would fail here
    text = section_of(page, section.heading)
    assert f"`{path.parent.name}/{path.name}`: it is missing" in text and "**shown" not in text
    assert f"| {section.heading} (**incomplete**) |" in page
    assert "Not run yet" not in page and "**shown**" in page


@pytest.mark.parametrize(
    ("file", "keys", "value", "reason"),
    [
        ("evaluate", "step", 2, "it is from step 2, and the best model from step 20"),
        ("grammar", "terminals", ["x", "y", "z"], "their rules for `demo3f` differ"),
    ],
)
def test_a_stale_result_is_not_shown_and_other_rules_are_not_pooled(
    results, file, keys, value, reason
):
    results.set(f"kinds/demo3f-rel.*seed1/{file}", keys, value)
    text = section_of(results.page(), "Figure 4:")
    assert reason in text and "**shown" not in text and "|" not in text


def test_the_result_of_an_unfinished_run_is_not_shown(results):
    results.set("uniform/abs.*x40/config", "config steps", 40)
    results.files("uniform/abs.*x40/train")[0].unlink()
    assert "its run is unfinished" in section_of(results.page(), "Appendix H")


def test_a_fault_in_a_section_is_raised_and_the_old_page_stays(results, monkeypatch, tmp_path):
    before = results.page()
    faulty = report.SECTIONS["H"]._replace(write=lambda *_: (tmp_path / "nothing").read_text())
    with monkeypatch.context() as patch, pytest.raises(FileNotFoundError):
        patch.setitem(report.SECTIONS, "H", faulty)
        results.page()
    assert (tmp_path / "report.md").read_text("utf-8") == before
    assert (tmp_path / "figures/kinds.png").exists()

    folder = shutil.copytree(results.folders["inside"][0], tmp_path / "copy")
    (folder / "log.jsonl").unlink()
    results.folders = results.folders | {"inside": [folder]}
    with pytest.raises(InputError, match="log.jsonl is missing"):
        results.page()


def test_a_missing_figure_is_named_and_an_old_one_goes_with_its_result(results, tmp_path):
    page = results.page()
    assert "`probe_layers.png` is missing" in page
    assert "![kinds](figures/kinds.png)" in page
    (tmp_path / "figures/mine.png").touch()
    stale = {results.folders["kinds"][0] / "evaluate.json": "it has other flags"}
    assert "it has other flags" in results.page(out_of_date=stale)
    assert not (tmp_path / "figures/kinds.png").exists()
    assert (tmp_path / "figures/mine.png").exists()


def test_a_section_that_is_not_renewed_keeps_its_text_and_figure_unless_it_is_stale(
    results, tmp_path
):
    before = section_of(results.page(), "Figure 4")
    results.files("kinds/demo3f-rel.*seed1/evaluate")[0].unlink()
    page = results.page(renew=["H"])
    heading, note, text = section_of(page, "Figure 4").split("\n\n", 2)
    assert f"{heading}\n\n{text}" == before and "--only figure4" in note
    assert "| Figure 4: attention types (kept) | 4 | 0 | 0 |" in page
    assert (tmp_path / "figures/kinds.png").exists()
    assert results.page(renew=["H"]) == page

    results.set("kinds/demo3f-rel.*seed0/evaluate", "step", 2)
    assert "**Incomplete.**" in section_of(results.page(renew=["H"]), "Figure 4")
    assert not (tmp_path / "figures/kinds.png").exists()


def test_another_presets_page_is_not_kept(results):
    results.page("smoke")
    results.files("uniform/uni/evaluate")[0].unlink()
    assert "**Incomplete.**" in section_of(results.page(renew=[]), "Appendix H")
