"""Every notation, saved in every way, gives the grammar that it means, or one clear line."""

import json

import numpy as np
import pytest
from conftest import language, refusal, script
from hypothesis import given, settings
from hypothesis import strategies as st

import grammar
import notation
import parse
from cli import InputError
from notation import PlainRule, Symbol

MEANING = {"café runs": 0.25, "the dog runs": 0.75}
NOTATIONS = {
    "nltk": "NP -> 'café' [0.25] | \\\n 'the' \"dog\" [0.75]\n%start S\nS -> NP 'runs'\n",
    "tight": "S->NP 'runs'\nNP->'café'[2,5e-1]\n  |‘the’ “dog”[.75]\n",
    "unquoted": "S → NP runs\n1 9 NP --> café\n2 NP --> the dog\n1 NP --> the dog\n",
    "printout": "  9|->8 runs\n    8|->café [1]\n    8|->the dog [3]\n{'a': [1, 2]}\n",
    "gr": "1\tNP\tcafé\t7\n3\tNP\tthe dog\n2\tROOT\tNP runs\t1\n",
    "bnf": '<s> ::= <n p> "runs" ;\n<n p> ::= café [1]\n | \'the\'\n "" dog [3];\n',
}
SAVINGS = {
    "as it is": lambda t: t.encode(),
    "CRLF and a mark": lambda t: t.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda t: t.replace("\n", "\r").encode(),
    "UTF-16": lambda t: t.encode("utf-16"),
    "UTF-16 without a mark": lambda t: t.encode("utf-16-be"),
    "Windows": lambda t: t.encode("cp1252") if "→" not in t else t.encode(),
    "tabs": lambda t: (
        t.replace("NP ", "NP\t")
        .replace("the ", "the\t")
        .replace("\t7", "")
        .replace("\t1\n", "\n")
        .encode()
    ),
    "hard spaces": lambda t: t.replace(" ", "\xa0").encode(),
    "blank lines": lambda t: ("\n \n" + t.replace("\n", " \n\n").rstrip()).encode(),
    "comments": lambda t: ("# it's\n" + t.replace("}\n", "}").replace("\n", " # a | b\n")).encode(),
}


def meaning(g):
    return {g.decode(x): p for x, p in language(g).items()}


@pytest.mark.parametrize("saved", SAVINGS)
@pytest.mark.parametrize("name", NOTATIONS)
def test_every_notation_however_it_is_saved(name, saved, tmp_path):
    (path := tmp_path / "g.txt").write_bytes(SAVINGS[saved](NOTATIONS[name]))
    assert meaning(grammar.load(path)) == pytest.approx(MEANING)


def test_the_authors_json_holds_places_and_not_ids():
    leaves = [{"id": 7, "children": None}, {"id": 0, "children": None}]
    levels = [[{"id": 1, "children": [[0, 0]]}], [{"id": 5, "children": [[1], [0, 1]]}], leaves]
    g = grammar.from_text(json.dumps({"all": levels}, indent=1))
    assert meaning(g) == dict.fromkeys(["0 0", "0 7 0", "7 0 0", "7 0 7 0"], 0.25)


def test_what_is_a_terminal():
    assert grammar.from_text('a -> "a" b\nb -> "b"').symbols == ("a", "b", "a", "b")
    assert grammar.from_text("1\tS\t'' # x\n1\tS\t# |").terminals == ("#", "''", "|")
    assert grammar.from_text("S -> [ S ] | { }").terminals == ("[", "]", "{", "}")
    assert grammar.from_text('<a> ::= " "|;|!;').terminals == (" ", "!", ";")


NAMES = st.text(min_size=1, max_size=4) | st.sampled_from(
    ["'s", "#", "|", "->", "(", "$x$", "ไทย", "'\"", "ε", "[1]", "\\", "%start", "1", 'T"x"', "‘"]
)


@settings(max_examples=300)
@given(NAMES, NAMES, NAMES)
def test_any_name_survives_saving_and_loading(start, inner, word):
    rules = [PlainRule(start, (Symbol(inner + "x", False), Symbol(word, True)), 1.0)]
    rules.append(PlainRule(inner + "x", (Symbol(word, True),), 1.0))
    assert notation.rules_of(notation.write(rules)) == rules
    g = grammar.from_rules(rules, "g")
    assert g.encode(g.decode([0, 0])).tolist() == [0, 0]


TREES = """*x* a header *x*
( (S (NP-SBJ=1 (DT The) (NN cat)) (VP (VBD sat) (NP (-NONE- *T*-1))) (. .)) )
(ROOT (S (NP (NP (DT A) (NN dog)) (SBAR (-NONE- 0)))
   (VP (VBD ran)) (. .)))
(S (NP (-LRB- -LRB-) (NN it)) (VP (VBD fell)) (. .))
"""


def test_a_treebank(tmp_path):
    (tmp_path / "00").mkdir()
    (path := tmp_path / "00/a.mrg").write_text(TREES)
    (tmp_path / "README").write_text("not trees")
    (tmp_path / "00/a.prd").write_text("( (S (NP-SBJ The cat) (VP sat) .))")
    (tmp_path / "00/a.pos").write_text("(/( See/VB )/) [ it/PRP ]")
    (tmp_path / "index").write_bytes(bytes(range(256)))
    expected = {"DT NN VBD .": 2 / 3, "-LRB- NN VBD .": 1 / 3}
    assert meaning(grammar.load(path)) == meaning(grammar.load(tmp_path)) == expected
    shown = script("grammar", "--min_count 2 --data", tmp_path).stdout
    assert meaning(grammar.from_text(shown)) == {"DT NN VBD .": 1}
    assert "lower --min_count" in refusal("grammar", "--min_count 3 --data", path)
    path.write_text(TREES[:-5])
    assert "a.mrg: the file ends inside a tree" in refusal("grammar", "--data", path)


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", ": there are no rules"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", ": this is a binary file"),
        (b"S -> S 'a'", ": no derivation from S ever ends"),
        (b"\nS -> NP 'runs'", ":2: NP is used but has no rule"),
        (b"<a> ::= x\n\n<b> ::= <c>", ":3: c is used but has no rule"),
        (b"S -> a [1]\nS -> b", ":2: give a weight to all"),
        (b"S -> a [-1]", ":1: a weight is a number"),
        (b"S -> a [1/3] | b [2/3]", ":1: a weight is a number"),
        (b"12 " * 400, ": no derivation from 12"),
        (b"S -> a [nan]", ":1: a weight is a number"),
        (b"1\tS\ta\nx\tS\tb", ":2: a weight is a number"),
        (b"S -> a [0]", ": S has no rule with a weight above 0"),
        (b"S -> 'a", ":1: did not expect '"),
        (b"S -> a [1] b", ":1: did not expect b after a weight"),
        (b"S a b", ":1: expected a rule"),
        (b"%start T\nS -> a", ": the start symbol T has no rule"),
        (b'{"all": [[]]}', ': expected "all"'),
        (b'{\n"all": ', ":2: this is not valid JSON"),
        (b"S -> " + b"a|" * 300_000, ": a grammar may have 100,000 rules"),
        (
            b"".join(b"A%d -> A%d\n" % (i, i + 1) for i in range(2001)),
            ": it has 2,001 nonterminals",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_fault_names_the_file_the_line_and_the_cause(tmp_path, content, message):
    (path := tmp_path / "g.cfg").write_bytes(content)
    with pytest.raises(InputError) as caught:
        grammar.load(path)
    assert str(caught.value).startswith(f"{path}{message}")


def test_notices(caplog):
    grammar.from_text("A -> 'a' [3] | B [3]\nS -> A A\nB -> B 'b'", "g")
    said = caplog.text
    assert "normalised the weights of A," in said and "start symbol A never leads to S" in said
    assert "no derivation from B ever ends" in said


WORDS = [*"SAa'|[#ε1\t\n(){\\;", "'a'", "''", "->", "[1]", "[0]", "%start", "<S>", "::=", "\nA ->"]


@settings(max_examples=500)
@given(st.sampled_from(["S ->", "<S> ::=", "1\tS", "(S (", ""]), st.lists(st.sampled_from(WORDS)))
def test_any_text_gives_a_grammar_or_a_clean_error(tmp_path_factory, head, words):
    (path := tmp_path_factory.getbasetemp() / "fuzz").write_text(" ".join([head, *words]), "utf-8")
    try:
        g = grammar.load(path)
        xs = [x for x in g.sample(3, np.random.default_rng(0)) if len(x) < 30]
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert grammar.from_text(g.to_text()).symbols == g.symbols
        assert parse.accepts(g, xs).all()
