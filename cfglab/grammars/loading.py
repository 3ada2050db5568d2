"""What `--data` may name beyond the paper's five: a built-in grammar, a file, or a treebank."""

from dataclasses import replace
from pathlib import Path

from cfglab.grammar import PAPER_GRAMMARS, Grammar, InputError
from cfglab.grammars import families, notation, treebank
from cfglab.grammars.rules import from_rules

# The built-in grammars, each with its `cut`. These are files in this folder ...
_FILES = {"demo": 15, "demo3f": 15, "mini": 6, "mini3f": 6, "six3f": 30, "english": 4}
# ... and families.py draws these at random, from fixed seeds.
_DRAWN = {
    "cfg3e1": 50,
    "cfg3e2": 50,
    **{family + letter: 20 for family in ("cfg8", "cfg9", "cfg0") for letter in "abcde"},
}
BUILT_IN = (*_FILES, *PAPER_GRAMMARS, *_DRAWN)
_TREEBANK_CUT = 10


def load(source: str | Path, min_count: int | None = None) -> Grammar:
    if isinstance(source, str) and source in _FILES:
        g = from_text(notation.read_text(Path(__file__).with_name(f"{source}.cfg")), source)
        return replace(g, cut=_FILES[source])
    if isinstance(source, str) and source in _DRAWN:
        g = from_rules(families.draw(families.SHAPES[source]), source)
        return replace(g, cut=_DRAWN[source])

    path = Path(source)
    if not source or not path.exists():
        raise InputError(
            f"{source} is neither a file nor a built-in grammar ({', '.join(BUILT_IN)})"
        )
    text = "" if path.is_dir() else notation.read_text(path)
    if path.is_dir() or treebank.is_treebank(text):
        g = from_rules(treebank.read(path, min_count), str(path))
        return replace(g, name=path.absolute().stem, cut=_TREEBANK_CUT)
    return replace(from_text(text, str(path)), name=path.absolute().stem)


def from_text(text: str, name: str) -> Grammar:
    """A grammar from the text of a grammar file."""
    return from_rules(notation.rules_of(text, name), name)
