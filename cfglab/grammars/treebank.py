"""A grammar from bracketed trees, as Appendix G.1 derives one from the Penn Treebank.

Tags are the terminals. Function tags, traces and bookkeeping nodes are dropped, each rule weighs as
often as it is seen, and rare rules are cut. So one tree gives three rules:

    ( (S (NP-SBJ (DT The) (NN cat)) (VP (VBD sat) (NP (-NONE- *)))) )

    S -> NP VP        NP -> 'DT' 'NN'        VP -> 'VBD'        (and ROOT -> S)

    python grammar.py --data treebank/ --min_count 50 > treebank.cfg
"""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from cfglab.grammar import InputError
from cfglab.grammars import notation
from cfglab.grammars.notation import BETWEEN_TREES, is_treebank, skip
from cfglab.grammars.rules import PlainRule, Symbol, productive, reachable

_log = logging.getLogger("cfglab")

_PAPERS_MIN_COUNT = 50
_TREES_PER_COUNT = 75  # a small treebank keeps the rules that are seen once in so many trees
_BOOKKEEPING = {"ID", "CODE", "METADATA"}
_TRACE = re.compile(r"\*[\w?]+\*(-\d+)?|\*-\d+")  # *pro*, *T*-1, *-2
_PHRASE = re.compile(r"S|SBAR|[CI]P|W?(NP|VP|PP|ADJP|ADVP)")
_ROOTS = ("", "ROOT", "TOP")
_TOKEN = re.compile(r"[()\n]|[^\s()]+")
_Rule = tuple[str, tuple[Symbol, ...]]


class _Untagged(InputError):
    """A word stands directly under a phrase."""


def read(path: Path, min_count: int | None = None) -> list[PlainRule]:
    """The rules of a file, or of a folder's treebank files. The paper's `min_count` is 50."""
    trees, counts = _count_folder(path) if path.is_dir() else _count_file(path)
    if not trees:
        raise InputError(f"{path}: there are no bracketed trees in it, with a tag on each word")
    least = min_count or min(_PAPERS_MIN_COUNT, max(1, trees // _TREES_PER_COUNT))
    kept = [PlainRule(lhs, rhs, count) for (lhs, rhs), count in counts.items() if count >= least]

    # Cutting may leave a symbol with no way to end, or with no way to be reached.
    usable = productive(kept)
    if "ROOT" not in usable:
        raise InputError(
            f"{path}: no sentence is made of rules seen {least} times; lower --min_count"
        )
    kept = [rule for rule in kept if all(b.terminal or b.name in usable for b in rule.rhs)]
    kept.sort(key=lambda rule: (rule.lhs != "ROOT", rule.lhs, -rule.weight, rule.rhs))
    reached = reachable(kept)
    kept = [rule for rule in kept if rule.lhs in reached]
    _log.warning(
        f"{path}: {trees:,} trees; kept {len(kept):,} rules, each seen {least} times or more"
    )
    return kept


def _count_folder(folder: Path) -> tuple[int, Counter[_Rule]]:
    """A treebank's folder also holds manuals, and copies of the trees without their tags."""
    trees = 0
    counts = Counter[_Rule]()
    untagged = []
    files = sorted(folder.rglob("*"))
    for file in tqdm(files, desc="reading trees", delay=2, leave=False, mininterval=1):
        hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if hidden or not file.is_file():
            continue
        with notation.open_text(file) as text:
            if not is_treebank(text.read(10_000)):
                continue
        try:
            more_trees, more_counts = _count_file(file)
        except _Untagged as error:
            untagged.append(error)
            continue
        trees += more_trees
        counts.update(more_counts)
    if untagged and trees:
        _log.warning(f"{folder}: left out {len(untagged):,} files, as for {untagged[0]}")
    return trees, counts


def _count_file(file: Path) -> tuple[int, Counter[_Rule]]:
    """How many trees the file has, and how often each rule occurs in them."""
    text = unicodedata.normalize("NFC", notation.read_text(file))
    trees = list(_trees(text, str(file)))
    return len(trees), Counter(rule for rules in trees for rule in rules)


@dataclass
class _Bracket:
    label: str = ""
    words: list[str] = field(default_factory=list)
    has_brackets: bool = False
    children: list[Symbol] = field(default_factory=list)  # what those brackets have left


def _trees(text: str, source: str) -> Iterator[list[_Rule]]:
    """The rules of each tree."""
    line = 1
    end = 0
    while (begin := skip(BETWEEN_TREES, text, end)) < len(text):
        line += text.count("\n", end, begin)
        rules, end = _tree(text, begin, source, line)
        line += text.count("\n", begin, end)
        if rules:
            yield rules


def _tree(text: str, begin: int, source: str, line: int) -> tuple[list[_Rule], int]:
    """The rules of the tree that begins here, and where it ends."""
    stack: list[_Bracket] = []
    rules: list[_Rule] = []
    for match in _TOKEN.finditer(text, begin):
        token = match[0]
        if token == "\n":
            line += 1
        elif token == "(":
            if stack:
                stack[-1].has_brackets = True
            stack.append(_Bracket())
        elif not stack:
            raise InputError(f"{source}:{line}: did not expect {token} outside a tree")
        elif token != ")":
            if stack[-1].label or stack[-1].has_brackets:
                stack[-1].words.append(token)
            else:
                stack[-1].label = token
        else:
            bracket = stack.pop()
            is_empty = not bracket.label and not bracket.has_brackets  # as in (-LRB- ()
            if is_empty and stack and stack[-1].label not in _ROOTS:
                raise InputError(f"{source}:{line}: write the words ( and ) as -LRB- and -RRB-")
            is_dropped = _is_bookkeeping(bracket, stack)
            symbols = [] if is_dropped else _close(bracket, rules, f"{source}:{line}")
            if not stack:
                return ([*rules, ("ROOT", tuple(symbols))] if symbols else []), match.end()
            stack[-1].children += symbols
    raise InputError(f"{source}: the file ends inside a tree")


def _is_bookkeeping(bracket: _Bracket, above: list[_Bracket]) -> bool:
    """(CODE ...) may stand anywhere. (ID ...) stands beside the sentence; inside, ID is a tag."""
    beside_the_sentence = all(outer.label in _ROOTS for outer in above)
    return bracket.label == "CODE" or (bracket.label in _BOOKKEEPING and beside_the_sentence)


def _close(bracket: _Bracket, rules: list[_Rule], where: str) -> list[Symbol]:
    """What a bracket leaves for its parent. Its own rule, if it has one, joins `rules`."""
    label = re.sub(r"(?<=\w)[-=|].+", "", bracket.label)  # NP-SBJ=2 is NP, but -LRB- stays
    words = bracket.words
    if words:
        is_phrase = bool(_PHRASE.fullmatch(label))
        empty = words[0] in ("*", "0") and (is_phrase or label == "C")  # but (CD 0) is a word
        if bracket.has_brackets or (is_phrase and len(words) > 1):
            raise _Untagged(f"{where}: {words[0]} has no tag; write each word as (TAG word)")
        if label == "-NONE-" or empty or _TRACE.fullmatch(words[0]):
            return []
        return [Symbol(label, terminal=True)]
    phrase = Symbol(label, terminal=False)
    if label in _ROOTS or bracket.children in ([], [phrase]):
        return bracket.children
    rules.append((label, tuple(bracket.children)))
    return [phrase]
