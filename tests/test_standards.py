"""GBNF, W3C's EBNF and ISO's, point by point, and how a file is told to be in one of them."""

import itertools
import json
import random
import re

import pytest
from test_notation import meaning, strings_up_to

from cfglab import grammar
from cfglab.grammar import InputError

# A file, and its strings of up to three tokens.
GBNF = [
    ('root ::= "v" [12] | "w" [3]', ["v·1", "v·2", "w·3"]),
    ('root ::= "v" [0.5]', ["v·0", "v·.", "v·5"]),
    ('root ::= [ab] ab\nab ::= "x"', ["a·x", "b·x"]),
    ('root ::= ["a"]', ['"', "a"]),
    ("root ::= [#x2] | [a..c]", ["#", "x", "2", "a", ".", "c"]),
    ('#x41 is a comment\nroot ::= "a" #x42', ["a"]),
    (r'root ::= "\x41\u00e9\U0001F600" | [\[\]] | "\\\"\r"', ["Aé😀", "[", "]", '\\"\r']),
    ("root ::= [ぁ-あ+-]", ["ぁ", "あ", "+", "-"]),
    (r"root ::= [^\x00-|\u0080-\U0010FFFF]", ["}", "~"]),
    ('root ::= "ab"{2} | "c"{ 1, 2 } | "d"{3,} | "e"{0}', ["ab·ab", "c", "c·c", "d·d·d", ""]),
    ('root ::=\n  "a" |\n  ( "b" # why\n "c" ) "d" ?', ["a", "b·c", "b·c·d"]),
    ('unused ::= root root\nroot ::= 1-st\n1-st ::= "a"', ["a"]),
    ('root ::= "a"\nroot ::= "b"', ["b"]),
]
W3C = [
    ("A ::= B B\nB ::= [#x41-#x42]", ["A·A", "A·B", "B·A", "B·B"]),
    ("A ::= #x2a | #x00021 | #x3F", ["*", "!", "?"]),
    ("A ::= [#x41#x43x-y_-]", ["A", "C", "x", "y", "_", "-"]),
    ("A ::= [^#x20-#x7c]", ["}", "~"]),
    ("A ::= B? C\nB ::= [eE]\nC ::= [+-]", ["+", "-", "e·+", "e·-", "E·+", "E·-"]),
    (r"""A ::= '\' ["n\] | "'" """, ['\\·"', "\\·n", "\\·\\", "'"]),
    ("A ::= 'a' [ wfc: One Two ]\n  [VC: Three]\n | 'b' [NSC: Four]", ["a", "b"]),
    ("[4a] A ::= 'a' B /* a\n note */\n[28] B\n ::= 'b' [5]", ["a·b·5"]),
    ("A ::= 'a' 'b' | 'c' + #x64 | ('e')?", ["a·b", "c·d", "c·c·d", "e", ""]),
    ("[A1] A ::= B\n[A2.1] B ::= #x2a", ["*"]),
    ("A ::= B B\nB ::= [10]", ["0·0", "0·1", "1·0", "1·1"]),
    ("Base ::= [ATGC]", ["A", "T", "G", "C"]),
    ("[1] doc ::= '<' root\n[2] root ::= 'r'", ["<·r"]),
]
ISO = [
    ('n = [minus sign], "1"; minus sign = "-";', ["1", "-·1"]),
    ('n = minussign, minus\n  sign; minus  sign = "-";', ["-·-"]),
    ('(* a (* b *) "*)" it\'s *) n = "a" (* (* c *) *), \'"\';', ['a·"']),
    ('n = (/ "a" /), "b" / (: "c", "d" :) ! m. m = "e".', ["b", "a·b", "", "c·d", "e"]),
    ('n = "a", nothing | ; nothing = ;', ["a", ""]),
    (r'n = "\", "#", ("a" | "b");', ["\\·#·a", "\\·#·b"]),
    ('n = "x", 2 * a | 3 * ["b"]; a = "a";', ["x·a·a", "", "b", "b·b", "b·b·b"]),
    ('n = 1 * (2 * "a", "b") | 0 * "c", "d";', ["a·a·b", "d"]),
    ('n = {a}, [a | b]; a = "x", "x"; b = "y";', ["", "x·x", "y", "x·x·y"]),
]


@pytest.mark.parametrize("text, strings", GBNF)
def test_gbnf(text, strings):
    assert strings_up_to(grammar.from_text(text, "g.gbnf"), 3) == set(strings)
    assert strings_up_to(grammar.from_text(f"# notation: gbnf\n{text}"), 3) == set(strings)


@pytest.mark.parametrize(
    "notation, text, strings", [("w3c", *case) for case in W3C] + [("iso", *case) for case in ISO]
)
def test_w3c_and_iso_are_told_by_their_content(notation, text, strings):
    assert strings_up_to(grammar.from_text(text, "g.ebnf"), 3) == set(strings)
    assert strings_up_to(grammar.from_text(f"/* notation: {notation} */\n{text}"), 3) == set(
        strings
    )


def test_a_notation_may_be_named_in_capitals():
    g = grammar.from_text("# Notation: W3C\nA ::= 'v' [3] | 'w' [1]")
    assert meaning(g) == {"v 3": 0.5, "w 1": 0.5}


def test_the_dot_of_gbnf_is_any_character():
    g = grammar.from_text('root ::= "a" tail .\ntail ::= "b" .', "g.gbnf")
    assert g.mean_length == pytest.approx(4) and len(g.terminals) == 95


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("g.gbnf", 'root ::= "a"\n  <think> .*', ":2: <...> is one of a model's tokens"),
        ("g.txt", "root ::= <a> b </a>\nb ::= !</a>*", ":1: <...> is one of a model's tokens"),
        ("g.txt", "root ::= <[1000]>", ":1: <...> is one of a model's tokens"),
        ("g.gbnf", "root ::= a\na ::= b", ":2: b is used but has no rule"),
        ("g.gbnf", 'root ::= "a";', ":1: did not expect ; in GBNF's notation"),
        ("g.ebnf", "A ::= B - C\nB ::= #x41 | #x42\nC ::= #x41", ":1: exceptions, a - b,"),
        ("g.ebnf", 'A ::= [^"\\] B', ":1: B is used but has no rule"),
        ("g.ebnf", "[1] A ::= [http://example.org/#NT-A]", ":1: a link is not followed"),
        ("g.ebnf", 'n = {"a"}-;', ":1: exceptions, a - b,"),
        ("g.ebnf", 'n = a, ? b ?; a = "a"; b = "b";', ":1: a special sequence"),
        ("g.ebnf", 'n = [minus sgn], "1"; minus sign = "-";', ":1: minus sgn is used but has no"),
    ],
)
def test_what_a_standard_has_and_cfglab_does_not_read(name, text, cause):
    with pytest.raises(InputError) as caught:
        grammar.from_text(text, name)
    assert str(caught.value).startswith(name + cause)


@pytest.mark.parametrize(
    "text, standard, string_of_the_standard, string_of_our_own",
    [
        ('root ::= "v" [12] | "w" [34]', "gbnf", "v·1", "v"),
        ('root ::= [ab] ab\nab ::= "x"', "gbnf", "a·x", "x·x"),
        ('root ::= tail .\ntail ::= "" .', "gbnf", "!·!", ""),
        ("A ::= 'v' [12] | 'w' [34]", "w3c", "v·1", "v"),
        ("A ::= [S] S\nS ::= #x20", "w3c", "S· ", " "),
    ],
)
def test_two_readings_are_refused(text, standard, string_of_the_standard, string_of_our_own):
    with pytest.raises(InputError, match=f"`# notation: {standard}` or `# notation: cfglab`"):
        grammar.from_text(text)
    theirs = strings_up_to(grammar.from_text(f"# notation: {standard}\n{text}"), 2)
    ours = strings_up_to(grammar.from_text(f"# notation: cfglab\n{text}"), 2)
    assert string_of_the_standard in theirs - ours and string_of_our_own in ours - theirs


@pytest.mark.parametrize(
    "text, expected",
    [
        ('root ::= "a" [0.75] | "b" [0.25]', {"a": 0.75, "b": 0.25}),
        ('root ::= "a" [75] | "b" [25]', {"a": 0.75, "b": 0.25}),
        ('root ::= ("a" [3] | "b" [1])', {"a": 0.75, "b": 0.25}),
        ('root ::= "a"\nroot ::= "b"', {"a": 0.5, "b": 0.5}),
        ('root ::= [adj] "x"\nadj ::= "y"', {"x": 0.5, "y x": 0.5}),
        ('root ::= "a" #x42;', {"a B": 1}),
        ("S ::= [CLS] A\nA ::= x", {"[CLS] x": 1}),
        ('n = a b.\na = "1".\nb = "2".\nab = "3".', {"1 2": 1}),
        ('n = a?, b?; a = "1"; b = "2";', {"": 0.25, "1": 0.25, "2": 0.25, "1 2": 0.25}),
        (r'n = "\t", [a-b];', {"⇥ a": 0.5, "⇥ b": 0.5}),
    ],
)
def test_our_own_ebnf_is_not_taken_for_a_standard(text, expected):
    assert meaning(grammar.from_text(text)) == pytest.approx(expected)


# How each notation writes a rule, a name, the terminals a and b, a class of both, a sequence, and
# the operators ? and *. The last is Python's, which says what the language is.
SPELLINGS = {
    "g.cfg": ("{} -> {}", "{}", ["'a'", '"b"', "[a-b]"], " ", "({})?", "({})*"),
    "g.bnf": ("<{}> ::= {}", "<{}>", ['"a"', '"b"', '"a".."b"'], " ", "[{}]", "{{{}}}"),
    "g.gbnf": ("{} ::= {}", "{}", ['"a"', r'"\x62"', "[ab]"], " ", "({}){{0,1}}", "({})*"),
    "w3c.ebnf": ("[1] {} ::= {}", "{}", ["'a'", "#x62", "[b#x61]"], " ", "({})?", "({})*"),
    "iso.ebnf": ("{} = {};", "{}", ["'a'", '"b"', '("a" / "b")'], ", ", "[{}]", "(: {} :)"),
    "regex": ("", "", ["a", "b", "[ab]"], "", "({})?", "({})*"),
}


def expression(rng, depth, names, spelling):
    _, _, terminals, joint, option, loop = spelling
    kind = rng.randrange(2, 6) if depth else rng.randrange(2)
    if kind < 2:
        return rng.choice(names if kind and names else terminals)
    first, second = (expression(rng, rng.randrange(depth), names, spelling) for _ in range(2))
    both = first + joint + second
    return [both, f"({first}|{second})", option.format(first), loop.format(both)][kind - 2]


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name != "regex"])
def test_random_grammars_have_the_language_of_their_regular_expressions(name):
    rule, written_name, *_ = spelling = SPELLINGS[name]
    candidates = [x for n in range(5) for x in itertools.product("ab", repeat=n)]
    for seed in range(0, 80, 2):
        part = expression(random.Random(seed), 2, [], spelling)
        root = expression(random.Random(seed + 1), 3, [written_name.format("part")], spelling)
        text = f"{rule.format('root', root)}\n{rule.format('part', part)}"
        part = expression(random.Random(seed), 2, [], SPELLINGS["regex"])
        regex = expression(random.Random(seed + 1), 3, [f"({part})"], SPELLINGS["regex"])
        expected = {"·".join(x) for x in candidates if re.fullmatch(regex, "".join(x))}
        assert strings_up_to(grammar.from_text(text, name), 4) == expected, text


@pytest.mark.parametrize("name", ["cfg8a", "cfg9d", "cfg0c"])
def test_random_layered_grammars_read_back_from_the_notations_without_operators(name):
    g = grammar.load(name)
    rules = [(g.symbols[a], " ".join(g.symbols[b] for b in rhs), p) for a, rhs, p in g.rules]
    levels = [
        [
            {"id": g.symbols[a], "children": [[*map(lower.index, r.rhs)] for r in g.rules_of[a]]}
            for a in upper
        ]
        for upper, lower in itertools.pairwise([*g.levels, []])
    ]
    arrows = "".join(f"{lhs} → {rhs}\n" for lhs, rhs, _ in rules)
    columns = "".join(f"{prob}\t{lhs}\t{rhs}\n" for lhs, rhs, prob in rules)
    for text in (g.to_text(), arrows, columns, json.dumps({"all": levels})):
        assert grammar.from_text(text).digest == g.digest
