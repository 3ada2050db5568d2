"""A model's samples as text, with its next-token probabilities beside the exact ones."""

from typing import Any

from cfglab import plots


def to_text(result: dict[str, Any]) -> str:
    parts = ["{run}: {data}, step {step:,}, temperature {temperature:g}".format(**result)]
    for number, sample in enumerate(result["samples"], start=1):
        parts.append(f"sample {number}: {sample['verdict']}\n{sample['text']}")
        if "choices" in sample:
            heading = "the probabilities of each next token, at temperature 1"
            parts.append(f"{heading}\n{table(sample['choices'])}")
    parts.append(f"valid: {result['valid']:,} of {len(result['samples']):,}")
    return "\n\n".join(parts)


def table(choices: list[dict[str, Any]]) -> str:
    """A row for each of samples.choices."""
    rows = []
    for choice in choices:
        cells = [choice["written"]]
        for option in choice["options"]:
            exact = f"{option['exact']:.3f}" if option["exact"] else "0"
            cells += [f"  {option['token']}", f"{option['model']:.3f}", exact]
        rows.append(cells)
    columns = ["written", *["  token", "model", "exact"] * len(choices[0]["options"])]
    return plots.table("at", plots.Grid(None, range(1, len(rows) + 1), columns, texts=rows))
