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
from collections import Counter, defaultdict
from pathlib import Path
from string import digits

from tqdm import tqdm

from cfglab.grammar import InputError
from cfglab.grammars import notation
from cfglab.grammars.rules import PlainRule, Symbol, productive, reachable
from cfglab.grammars.scanner import skip
from cfglab.grammars.syntax import Source

_log = logging.getLogger("cfglab")

_PAPERS_MIN_COUNT = 50
_TREES_PER_COUNT = 75  # a small treebank keeps the rules that are seen once in so many trees
_PHRASE = re.compile(r"S|SBARQ?|SINV|SQ|FRAG|[CI]P|(?:WH?)?(?:NP|VP|PP|A(?i:dj|dv)P)")
_PERHAPS_A_PHRASE = r"[ADQTv]P|VNP|CONJP|PRN|[nvp]p"  # some treebanks have such tags
_NULL = re.compile(  # a leaf's label and word
    rf"""  (?i:-NONE|-NULL-|-EMPTY-).*
         | \S+ \ (?: \*(?![LR]RB)(?=[^*]*[\w?])[^*]+\*.* | \*[-=]\d+ | ∅ )  # *pro*, *T*-1, *-2
         | (?:{_PHRASE.pattern}|CONJP|C|COMP|P|TO|W\w+) \ [0Øε]             # but (CD 0) is a word
         | (?:{_PHRASE.pattern}|C) \ \*.*
    """,
    re.VERBOSE,
)
_WORD_AND_TAG = re.compile(r"\S[/_][A-Z][A-Z$]*\d?\s*\)?$")  # cat/NN, cat_NN
_SIGN = re.compile(r"\W.*|SYM.*|PU.*|PONCT|NFP|LS|SW")  # under these tags, a lone * is a word
_ROOTS = ("", "ROOT", "TOP")
_LEAF = re.compile(r"\(\s*(?P<tag>[^\s()]+)\s+(?P<word>[^\s()][^()]*)\)")
_TOKEN = re.compile(rf"{_LEAF.pattern}|\(\s*(?P<label>[^\s()]*)|\)|[^\s()]+")
_Rule = tuple[str, tuple[Symbol, ...]]
_BETWEEN_TREES = re.compile(
    r"""(?: \s+
          | (?:\*x\*|[\#%;]).*               # the Penn Treebank's header, and comments
          | /~?\*[\s\S]*?\*~?/               # CorpusSearch's comments
          | </?\w[^<>\n]*>(?!\ *[^\s(])      # <S ID=1>
          | \w\S*\t(?=\(\w*\ ?\()            # a column that names the tree
        )*""",
    re.VERBOSE,
)


def is_treebank(text: str) -> bool:
    """Whether the text begins with a bracketed tree."""
    beginning = text[skip(_BETWEEN_TREES, text, 0) :]
    return bool(re.match(r"\(\s*(\w[^\s()]*\s*)?\(", beginning))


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
    if untagged and not trees:
        raise untagged[0]
    if untagged:
        _log.warning(f"{folder}: left out {len(untagged):,} files, as for {untagged[0]}")
    return trees, counts


def _count_file(file: Path) -> tuple[int, Counter[_Rule]]:
    """How many trees the file has, and how often each rule occurs in them."""
    source = Source(str(file), unicodedata.normalize("NFC", notation.read_text(file)))
    rules, leaves = _rules(source)
    every_leaf = [leaf for own in leaves.values() for leaf in own]
    slashed = [leaf for leaf in every_leaf if _WORD_AND_TAG.search(leaf[0])]
    if 2 * len(slashed) > len(every_leaf):
        raise _untagged(source, slashed[0])

    # A phrase's label must not pass for a tag. But a tag may head a compound of its own kind, as in
    # (N (N21 ice) (N22 cream)), and now and then another compound.
    as_phrase = Counter(
        lhs
        for lhs, rhs in rules
        if not any(child.terminal and child.name.rstrip(digits) == lhs for child in rhs)
    )
    for tag, own in leaves.items():
        is_phrase = _PHRASE.fullmatch(tag) or 3 * as_phrase[tag] >= len(own)
        if not is_phrase and re.fullmatch(_PERHAPS_A_PHRASE, tag):
            is_phrase = as_phrase[tag] > 0 or any(leaf["word"].split()[1:] for leaf in own)
        if is_phrase:
            raise _untagged(source, own[0], f"has no tag, only the phrase {tag}")
    return as_phrase["ROOT"], Counter(rules)


def _untagged(source: Source, place: re.Match[str], fault: str = "has no tag") -> InputError:
    if _WORD_AND_TAG.search(place[0]):
        fault = "has word/TAG leaves, which are not read"
    cause = f"{' '.join(place[0].split())} {fault}; write each word as (TAG word)"
    return _Untagged(source.unreadable(source.line_at(place.start()), cause))


def _rules(source: Source) -> tuple[list[_Rule], dict[str, list[re.Match[str]]]]:
    """The rule of each bracket and a rule of ROOT for each tree; and each tag's leaves."""
    text = source.text
    has_colons = bool(re.search(r"\(\w+:[^\s()]+\s*\(", text))  # in phrases' labels, as NP:SB
    stars_are_null = "(-NONE-" not in text  # a treebank with that tag has no other null elements

    rules: list[_Rule] = []
    leaves = defaultdict(list)
    stack: list[tuple[str, list[Symbol]]] = []  # each open bracket's label and children
    position = 0
    while token := _TOKEN.search(text, position if stack else skip(_BETWEEN_TREES, text, position)):
        position = token.end()
        if token["label"] is not None:
            stack.append((_category(token["label"], has_colons), []))
            continue
        if token["tag"]:
            label = _category(token["tag"], has_colons)
            word = token["word"].split()[0]
            is_null = word == "*" and stars_are_null and not _SIGN.fullmatch(label)
            symbols = [] if is_null or _NULL.fullmatch(f"{label} {word}") else [Symbol(label, True)]
        elif not stack:
            line = source.line_at(token.start())
            raise source.unreadable(line, f"did not expect {token[0]} outside a tree")
        elif token[0] != ")":
            if stack[-1][0] == "CODE":
                continue
            raise _untagged(source, token)
        else:
            label, symbols = stack.pop()
            if text[token.start() - 1] == "(" and stack and stack[-1][0] not in _ROOTS:
                line = source.line_at(position)  # it is (-LRB- (), say
                raise source.error(line, "write the words ( and ) as -LRB- and -RRB-")
            if label not in _ROOTS and symbols not in ([], [Symbol(label, terminal=False)]):
                rules.append((label, tuple(symbols)))
                symbols = [Symbol(label, terminal=False)]

        # (CODE ...) may stand anywhere. (ID ...) stands beside the sentence; inside, ID is a tag.
        is_note = label in ("ID", "METADATA") and all(outer in _ROOTS for outer, _ in stack)
        if symbols and label != "CODE" and not is_note:
            if token["tag"]:
                leaves[label].append(token)
            if stack:
                stack[-1][1].extend(symbols)
            else:
                rules.append(("ROOT", tuple(symbols)))
    if stack:
        raise InputError(f"{source.name}: the file ends inside a tree")
    return rules, leaves


def _category(label: str, has_colons: bool) -> str:
    """NP-SBJ=2, NP;*SBJ* and NP_SBJ are NP. But -LRB-, N_PL and VER:pres are tags as they stand."""
    label = re.sub(r"(?<=[^-])[-=|;#:].+" if has_colons else r"(?<=[^-])[-=|;#].+", "", label)
    return re.sub(rf"^({_PHRASE.pattern}|{_PERHAPS_A_PHRASE})_(?:[A-Z]{{2}}|\d).*", r"\1", label)
