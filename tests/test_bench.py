import json

from conftest import refusal, script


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
