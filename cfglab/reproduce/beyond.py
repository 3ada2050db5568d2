"""The page's sections on analyses that the papers do not make: errors, beliefs and patching."""

from pathlib import Path

from cfglab import plots
from cfglab.reproduce.tables import Found, Part, Result, mean, model_name, read, table


def errors(found: Found, figures: Path) -> list[Part]:
    """Where the KL lies, and when each level's rules are learned."""
    (folder,) = found["beyond"]
    result = read(folder, "errors")
    groups = {name: group for name, group in result["by_level"].items() if name != "start"}
    kl_percent = 100 / result["kl"]
    rows = [
        ["% of KL", *(mean(group, "kl_part", scale=kl_percent) for group in groups.values())],
        ["% of positions", *(f"{100 * group['share']:.1f}" for group in groups.values())],
    ]
    parts: list[Part] = [table([f"{model_name(folder)}, after closing", *groups], rows)]
    if snapshots := result["snapshots"]:
        steps = [snapshot["step"] for snapshot in snapshots]
        curves = {
            level: (steps, [snapshot["rules"][level]["learned"] for snapshot in snapshots])
            for level in result["rules"]
        }
        halfway = {level: step for level, step in result["learned_at"].items() if step is not None}
        order = ", ".join(f"{level} at {halfway[level]:,}" for level in reversed(halfway))
        title = f"The step at which each level's rules are half learned (NT1 is the root): {order}"
        figure = figures / "errors_snapshots.png"
        y = "share of the level's rules learned"
        plots.lines(figure, title, {model_name(folder): curves}, "training step", y, log_x=True)
        parts.append(figure)
    return parts


def beliefs(found: Found, figures: Path) -> list[Part]:
    """How much of the parser's belief a linear map reads from the state."""
    (folder,) = found["beyond"]
    result = read(folder, "beliefs")
    levels = list(result["last_tokens"])

    def best(layers: list[Result]) -> list[Result]:
        return [max((layer[level] for layer in layers), key=lambda s: s["r2"]) for level in levels]

    scores = {
        "best layer": best(result["layers"]),
        "untrained": best(result["untrained_layers"]),
        "last eight tokens": best([result["last_tokens"]]),
    }
    rows = [[label, *(mean(score, "r2", ".2f") for score in row)] for label, row in scores.items()]

    figure = figures / "beliefs.png"
    layers = range(len(result["layers"]))
    curves = {n: (layers, [layer[n]["r2"] for layer in result["layers"]]) for n in levels}
    r2 = [score["r2"] for score in scores["best layer"]]
    title = (
        f"At its best layer, a linear map explains {min(r2):.0%} to {max(r2):.0%} of the parser's "
        "probabilities of the symbol above the next token. NT2 is the level below the root"
    )
    x = "layer (0 is the embeddings)"
    plots.lines(figure, title, {model_name(folder): curves}, x=x, y="variance explained, R²")
    return [
        "A linear map from one state to the parser's belief about the next token's ancestors.",
        table([f"{model_name(folder)}, R²", *levels], rows),
        figure,
    ]


def patching(found: Found, figures: Path) -> list[Part]:
    """Whether later predictions use the state at a subtree's last token."""
    (folder,) = found["beyond"]
    levels = read(folder, "patching")["levels"]
    patches = {
        "last_token": "last token",
        "other_position": "another token",
        "same_nonterminal": "same NT",
    }
    rows = [
        [label, *(mean(scores[key][0], "effect", ".2f") for scores in levels.values())]
        for key, label in patches.items()
    ]

    panels = {}
    for key, name in (("last_token", "its last token"), ("other_position", "another token")):
        effects = [[layer["effect"] for layer in scores[key]] for scores in levels.values()]
        panels[name] = plots.Grid(effects, list(levels), range(len(effects[0])))
    whole = [scores["last_token"][0]["effect"] for scores in levels.values()]
    figure = figures / "patching.png"
    title = (
        "Copying the states of a subtree's last token from another string moves later predictions "
        f"{min(whole):.0%} to {max(whole):.0%} of the way to that string's"
    )
    x = "first layer copied (0 is the embeddings)"
    y = "level (NT2 is below the root)"
    plots.heat_maps(figure, title, panels, x, y, unit="share of the way", style=".2f")
    return [
        "One token's states are copied from a string with another NT there. An effect of 1 gives "
        "that string's predictions.",
        table([f"{model_name(folder)}, effect", *levels], rows),
        figure,
    ]
