"""A grammar from bracketed trees, as Appendix G.1 derives one from the Penn Treebank.

Tags are the terminals. Function tags and traces are dropped, each rule weighs as often as it is
seen, and rare rules are cut.

    python grammar.py --data treebank/ --min_count 50 > treebank.cfg
"""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

import notation
from notation import _HEADER, InputError, PlainRule, Symbol, is_treebank

_log = logging.getLogger("cfglab")

_UNTAGGED = re.compile(r"\([^\s()]+\s+[^\s()]+\s+[^\s)]")  # (NP the dog)
_Rule = tuple[str, tuple[Symbol, ...]]


def read(path: Path, min_count: int | None = None) -> list[PlainRule]:
    """The rules of a file, or of a folder's treebank files. The paper's `min_count` is 50."""
    counts, trees, untagged = Counter[_Rule](), 0, 0
    texts = _texts_in(path) if path.is_dir() else [(path, notation.read_text(path))]
    for file, text in texts:
        if _UNTAGGED.search(_HEADER.sub("", text)):
            untagged += 1
            continue
        for rules in _trees(text, str(file)):
            counts.update(rules)
            trees += 1
    if not trees:
        raise InputError(f"{path}: there are no bracketed trees in it, with a tag on each word")
    if untagged:
        _log.warning(f"{path}: left out {untagged:,} files whose words have no tags")
    least = min_count or min(50, max(1, trees // 75))
    kept = [PlainRule(lhs, rhs, n) for (lhs, rhs), n in counts.items() if n >= least]
    usable = notation.productive(kept)  # cutting may leave a symbol with no way to end
    kept = [r for r in kept if all(b.terminal or b.name in usable for b in r.rhs)]
    if "ROOT" not in usable:
        raise InputError(
            f"{path}: no sentence is made of rules seen {least} times; lower --min_count"
        )
    kept.sort(key=lambda r: (r.lhs != "ROOT", r.lhs, -r.weight, r.rhs))
    reached = notation.reachable(kept)
    kept = [rule for rule in kept if rule.lhs in reached]
    _log.warning(
        f"{path}: {trees:,} trees; kept {len(kept):,} rules, each seen {least} times or more"
    )
    return kept


def _texts_in(folder: Path) -> Iterator[tuple[Path, str]]:
    files = sorted(folder.rglob("*"))
    for file in tqdm(files, desc="reading trees", delay=2, leave=False, mininterval=1):
        hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if file.is_file() and not hidden:
            with file.open("rb") as raw:  # look before reading, since it may be anything
                start = raw.read(10_000).decode("ascii", "ignore").replace("\0", "")
            if is_treebank(start):
                yield file, notation.read_text(file)


def _trees(text: str, source: str) -> Iterator[list[_Rule]]:
    """The rules of each tree. The stack holds each open bracket's label, words and children."""
    stack: list[tuple[list[str], list[Symbol]]] = []
    rules: list[_Rule] = []
    for number, line in enumerate(text.splitlines(), 1):
        for token in re.findall(r"[()]|[^\s()]+", line if stack else _HEADER.sub("", line)):
            if token == "(":
                stack.append(([], []))
            elif not stack:
                raise InputError(f"{source}:{number}: did not expect {token} outside a tree")
            elif token != ")":
                stack[-1][0].append(token)
            else:
                symbols = _close(*stack.pop(), rules)
                if stack:
                    stack[-1][1].extend(symbols)
                elif symbols:
                    yield [*rules, ("ROOT", tuple(symbols))]
                    rules = []
    if stack:
        raise InputError(f"{source}: the file ends inside a tree")


def _close(words: list[str], children: list[Symbol], rules: list[_Rule]) -> list[Symbol]:
    """What a bracket leaves for its parent. Its own rule, if it has one, joins `rules`."""
    label = re.sub(r"(?<=\w)[-=|].+", "", words[0]) if words else "ROOT"  # NP-SBJ=2, but not -LRB-
    if len(words) > 1:
        return [] if label == "-NONE-" else [Symbol(label, True)]
    if label in ("ROOT", "TOP") or children in ([], [Symbol(label, False)]):
        return children
    rules.append((label, tuple(children)))
    return [Symbol(label, False)]
