import json

from conftest import refusal, script

import ingredients
from config import MAY_CHANGE, train_config


def test_the_benchmark_runs_beside_its_peers():
    flags = "--only step generate --dim 64 --layers 1 --batch_size 1 --repeats 1 --json"
    rows = [json.loads(line) for line in script("bench", flags).stdout.splitlines()]
    assert [row["against"].split()[-1] for row in rows] == [
        "GPT-2",
        "GPT-NeoX",
        "DeBERTa",
        "512",
        "generate",
        "generate",
    ]
    assert all(row["ratio"] == row["against_ms"] / row["ms"] for row in rows)
    assert "no benchmark fly" in refusal("bench", "--only fly")


def test_the_ingredients_lead_from_the_papers_recipe_to_the_laptop_preset():
    first, *_, last = ingredients._recipes(0)
    assert (first.block, first.optimizer, first.batch_size, first.lr) == ("gpt2", "adamw", 96, 3e-4)
    different = {
        k for k, v in vars(train_config({"preset": "laptop"})).items() if v != vars(last)[k]
    }
    assert different <= {"preset", *MAY_CHANGE}
    *_, row = script("ingredients", "--seconds 1 --only 8").stdout.splitlines()
    assert row.startswith("| + the penalty | 302,208 |") and 0 < float(row.split("|")[4]) < 2
