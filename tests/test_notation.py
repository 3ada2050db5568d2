"""Every notation, saved in every way, gives the grammar that it means, or one clear line."""

import json

import numpy as np
import pytest
from conftest import language
from hypothesis import given, settings
from hypothesis import strategies as st

from cfglab import grammar, parse
from cfglab.grammar import InputError
from cfglab.grammars.rules import PlainRule, Symbol, from_rules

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


def strings_up_to(g, longest):
    """The language's short strings, each with its tokens joined by dots, by a fixed point."""
    found = [{(word,)} for word in g.terminals] + [set() for _ in g.nonterminals]
    size = -1
    while size < sum(map(len, found)):
        size = sum(map(len, found))
        for lhs, rhs, _ in g.rules:
            strings = {()}
            for symbol in rhs:
                strings = {x + y for x in strings for y in found[symbol] if len(x + y) <= longest}
            found[lhs] |= strings
    return {"·".join(x) for x in found[g.start]}


# A file; its strings of up to three tokens; and a part of the warning, if it gets one.
READ = [
    # operators
    ('<n> ::= "-"? <d>+\n<d> ::= "1"', ["1", "1·1", "1·1·1", "-·1", "-·1·1"], ""),
    ('<n> ::= [<s>] "1" {"0"}\n<s> ::= "+"', ["1", "1·0", "1·0·0", "+·1", "+·1·0"], ""),
    ('<l> ::= <i> ("," <i>)*\n<i> ::= a', ["a", "a·,·a"], ""),
    ('<l> ::= "a"\n   {"," "a"}', ["a", "a·,·a"], ""),
    ("<d> ::= [x-z]", ["x", "y", "z"], ""),
    ('<d> ::= "1".."3" | "a"-"b"', ["1", "2", "3", "a", "b"], ""),
    ('<d> ::= [-] "1"', ["-·1"], "not as an optional part"),
    ("S -> D? N\nD -> 'a'\nN -> ('x' | 'y')", ["x", "y", "a·x", "a·y"], ""),
    ("E' -> 'a' T'*\nT' -> 'b' 'b'", ["a", "a·b·b"], ""),
    ("S -> A+B PRP$\nA+B -> 'a'\nPRP$ -> ,\n, -> ','", ["a·,"], ""),
    # ISO, Wirth and W3C
    ('(* ISO *)\nn = ["-"], odd digit, { odd digit } ;\nodd digit = "1" ; (* so\nfar *)',
     ["1", "1·1", "1·1·1", "-·1", "-·1·1"], ""),
    ('a = b, [ b ]; b = "x"\n  | "y", "y";', ["x", "x·x", "y·y", "x·y·y", "y·y·x"], ""),
    ('sum = one {"+" one} .\none = "1" | "=".', ["1", "=", "1·+·1", "1·+·=", "=·+·1", "=·+·="], ""),
    ("Doc ::= Gap? 'x' /* note */ [ WFC: Match ]\nGap\n  ::= #x20 | [#x41-#x42]",
     ["x", " ·x", "A·x", "B·x"], ""),
    ('f ::= [sign] "1"\nsign ::= "+"', ["1", "+·1"], ""),
    # GBNF
    ('side ::= "a"\nroot ::= side "->" side', ["a·->·a"], ""),
    ('root ::= (\n  "a" | # one\n  ("->" "b")\n)', ["a", "->·b"], ""),
    ('root ::= "a"{2,3} | "b"{2} | "c"{3,} | "d"{,1}',
     ["a·a", "a·a·a", "b·b", "c·c·c", "", "d"], ""),
    ('root ::= [0] | [1-2] [05]', ["0", "1·0", "1·5", "2·0", "2·5"], ""),
    ('root ::= "a" [12]', ["a·1", "a·2"], ""),
    ("root ::= [01]", ["0", "1"], ""),
    ('root ::= [e] e\ne ::= "x"', ["e·x"], ""),
    (r'root ::= "\\" (["\\/] | "u") | [\]#]', ['\\·"', "\\·\\", "\\·/", "\\·u", "]", "#"], ""),
    (r'root ::= "\"" | "\n" | "\x41\u00e9" | [ \t] | [+-]',
     ['"', "\n", "Aé", " ", "\t", "+", "-"], ""),
    ("root ::= [^ -{]", ["|", "}", "~"], "printable ASCII"),
    ('root ::= | "a" ws-1\nws-1 ::= " "?', ["", "a", "a· "], ""),
    # where nothing or not everything is quoted, these characters are terminals
    ("<e> ::= (<v>) | <v>+<v>\n<v> ::= x", ["(·x·)", "x·+·x"], ""),
    ("<e> ::= [ <v> ]\n<v> ::= x", ["[·x·]"], "or syntax: ["),
    ('<s> ::= (<s>) | ""', ["", "(·)"], ""),
    ('<e> ::= <v> * <v> | ( <v> )\n<v> ::= "x"', ["x·*·x", "(·x·)"], "or syntax"),
    ('<c> ::= " "|!|?|(|)', [" ", "!", "?", "(", ")"], ""),
    ("E ::= T * T | ( T )\nT ::= x", ["x·*·x", "(·x·)"], ""),
    ("<e> -> <d> | (<d>)\n<d> -> 0", ["0", "(·0·)"], ""),
    ("<n> ::= <d>+\n<d> ::= 0", ["0·+"], "or syntax: +"),
    ("<s> ::= x ; <t>\n<t> ::= y ;\n<t> ::= z", ["x·;·z"], "or syntax: ;"),
    # escapes
    (r'<s> ::= "\"" | "a\tb"', ['"', "a\tb"], ""),
    (r'<s> ::= "\" | "/"', ["\\", "/"], ""),
    (r'<s> ::= "\times"', [r"\times"], "as it stands"),
    (r"S -> '\' | '\beta'", ["\\", r"\beta"], ""),
    (r"S -> 'it\'s'", ["it's"], ""),
    (r"S -> '\n'", [r"\n"], "as it stands"),
    ("Grammar with 2 productions (start state = S)\n    A -> '\\\\'\n    S -> A A", ["\\·\\"], ""),
    # comments and terminators
    ("; a note\n<s> ::= 'a' <t> ; it's <t>\n;<t> ::= 'x'\n<t> ::= 'b';", ["a·b"], ""),
    ("// S -> x\nS -> a B // the top\n/* B -> y\n */\n(* z *) B -> b", ["a·b"], ""),
    ("% note\n-- note\nS -> a ; the top rule", ["a"], "as a comment"),
    ("S -> 'a' B -- a note\n  | B |\n  'c'\nB -> 'b' % a note", ["a·b", "b", "c"], ""),
    ("S -> a B; B -> b;", ["a·b"], ""),
    ("S -> a B.\nB -> b.", ["a·b"], "the end of a rule"),
    ("S -> W .\nW -> hi", ["hi·."], ""),
    ("S -> x // B\nB -> y", ["x·//·y"], "or syntax: //"),
    ("S -> x ; end", ["x·;·end"], "or syntax: ;"),
    ("<s> ::= a b; // x\n<s> ::= c;", ["a·b", "c"], ""),
    ("S -> a <0.3> | b 1/3", ["a·<0.3>", "b·1/3"], "or syntax: <0.3>, 1/3"),
    ("1 S a // note", ["a·//·note"], "only # begins a comment"),
    ("S -> x ; print x | y", ["y"], "or syntax: ;"),
    ("S -> num % num\nS -> num", ["num·%·num", "num"], ""),
    ("S -> a N ; a noun\nN -> dog", ["a·dog"], "as a comment"),
    ("S -> A B; A -> a; B -> b", ["a·b"], ""),
    ("S -> a | b ;", ["a", "b"], "the end of a rule"),
    ("S -> a | b.", ["a", "b."], "as part of the rule"),
    ("S -> 0 B 1\nB -> #", ["0·1"], "read `#` as a comment"),
    ("S -> x /* X */\nX -> x", ["x"], "read `/* X */` as a comment"),
    ("S -> a\n//S -> b\n;S -> c\n-----\n%S -> d", ["a"], ""),
    ("//S -> b\nS -> a", ["a"], ""),
    ("S -> a //x\n//x -> b", ["a·b"], "read //x as a nonterminal's name"),
    ("<s> ::= a\n\nThat is", ["a·That·is"], "or syntax: That, is"),
    # arrows, names and numbers
    ("S => a | a b", ["a", "a·b"], ""),
    ("S –> a", ["a"], ""),
    ("S ::= -LRB- ,\n-LRB- ::= a\n, ::= b", ["a·b"], ""),
    ("<op> ::= < | <= | <>", ["<", "<=", "<>"], ""),
    ("[1] Doc ::= Bit+ 'x' 'y'\n[2] Bit ::= [0] | [1]", ["0·x·y", "1·x·y"], ""),
    ("S -> a 1 | b 2", ["a·1", "b·2"], "as a terminal"),
    ("S -> a 1\nS -> b 0", ["a·1", "b·0"], "as a terminal"),
    ("S -> N 1\nN -> a 3 | b 1", ["a", "b"], "as its weight"),
    ("S -> a ∣ b", ["a·∣·b"], "or syntax: ∣"),
    ("P -> . | ... | !", [".", "...", "!"], "or syntax: ..."),
    # the empty string
    ("S -> λ | λ x", ["λ", "λ·x"], ""),
    ("1 S λ\n1 S λ x", ["λ", "λ·x"], ""),
    ("S -> a | ϵ", ["a", ""], ""),
    ("S -> a | λ", ["a", ""], "read λ as the empty string"),
    ("S -> λ x | y", ["λ·x", "y"], ""),
    ("S -> 'epsilon' | epsilon", ["epsilon", ""], ""),
    ('<s> ::= "a" | <empty>', ["a", ""], ""),
    ("S -> a | lambda", ["a", "lambda"], "or syntax: lambda"),
    ("1 S a\n1 S epsilon", ["a", ""], "as the empty string"),
    # words that hold a nonterminal's name, or a quote
    ("S -> N V\nN -> Sam | is\nV -> don't", ["Sam·don't", "is·don't"], "or syntax: don't;"),
    ("S -> Sam | Sue", ["Sam", "Sue"], "or syntax: Sam, Sue;"),
    ("S -> gate S1", ["gate·S1"], "or syntax: S1;"),
    ("S -> NP VP\nNP -> it", ["it·VP"], "nonterminals or syntax: VP;"),
    ("S -> NP VBD\nNP -> NNP", ["NNP·VBD"], "or syntax: NNP;"),
]  # fmt: skip


@pytest.mark.parametrize("text, strings, warning", READ, ids=range(len(READ)))
def test_a_file_is_read_as_it_is_meant(text, strings, warning, caplog):
    g = grammar.from_text(text)
    assert strings_up_to(g, 3) == set(strings)
    said = "".join(message for message in caplog.messages if message.startswith("warning"))
    assert warning in said and bool(warning) == bool(said)
    assert grammar.from_text(g.to_text()).digest == g.digest


@pytest.mark.parametrize(
    "text, cause",
    [
        ("S -> aSb | ab", "aSb holds a nonterminal's name; put spaces"),
        ("S -> Sab | c", "Sab holds a nonterminal's name"),
        ("S -> AB\nA -> a\nB -> b", "AB holds a nonterminal's name"),
        ("E -> E + E | (E) | x", "(E) holds a nonterminal's name"),
        ("S -> A* b\nA -> a", "A* holds a nonterminal's name"),
        ("S -> D x\nD -> [0-9]", "only if every terminal is quoted"),
        ('<l> ::= x ("," x)*', "only if every terminal is quoted"),
        ("<d> ::= 0 | 1 | ... | 9", "list them"),
        ('d = "0" | ... | "9" ;', "did not expect ..."),
        ("E -> E + E | 'x'", "+ stands between two symbols"),
        ("NP -> (D) 'dog'\nD -> 'a'", "write ( )? for an option"),
        ("S -> A , A\nA -> 'a'", "did not expect ,"),
        ("S -> A ; A\nA -> 'a'", "did not expect ;"),
        ("S -> 'a'\nS 'b'", ":2: expected a rule"),
        ('root ::= ("a" | "b"', "( is never closed"),
        ('root ::= "a")', "did not expect )"),
        ('<s> ::= ["a")', "[ is never closed"),
        ('root ::= "a"\n  b', ":2: b is used but has no rule"),
        ('n = [ sing ], "1" ;', "sing is used but has no rule"),
        ('n = {"1"}+ ;', "two readings"),
        ('a = b - "x" ;\nb = "x" | "y" ;', "exceptions, a - b, are not read"),
        (r"root ::= [\d]", r"\d is not read"),
        ("root ::= [z-a]", "a range must rise"),
        (r"root ::= [\x20-\uffff]", "by less than 50,000"),
        ('root ::= "a"{3,2}', "needs m <= n"),
        ('root ::= "a"{99999999999}', "needs m <= n"),
        ("root ::= " + "(" * 8000 + '"a"' + ")" * 8000, "nested too deeply"),
        ("S -> " + "['a' " * 8000 + "]" * 8000, "nested too deeply"),
        ("n = " + "{" * 8000 + '"a"' + "}" * 8000 + ";", "nested too deeply"),
        ("S -> 'a' [50%] | 'b' [50%]", "a weight is a number"),
        ("S -> 'a' [p=0.5]", "a weight is a number"),
        ("S -> NP[CASE=nom]\nNP -> 'I'", "a feature grammar"),
        ("S -> NP[+WH]\nNP -> 'who'", "a feature grammar"),
        ("S -> NP[sg] runs\nNP -> it", "did not expect [sg] directly after NP"),
        ("S -> 'a' [1] [2]", "did not expect [2] after a weight"),
        ("S -> NP[CASE=nom] runs\nNP -> I", "a feature grammar"),
        ('?start: item+ -> items\nitem: "a"', "Lark"),
        ("(1) S -> a\n(5) S -> b", "a weight is a number"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError) as caught:
        grammar.from_text(text)
    assert cause in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "name, text, line",
    [
        ("g.y", "%token NUM\n%%\nexp : NUM | exp '+' exp ;", 3),
        ("g.g4", "grammar Expr;\nexpr : INT ;", 1),
        ("g.peg", "Sum <- Num ('+' Num)* / Num", 1),
        ("g.abnf", 'greeting = "hi" / "ho"', 1),
        ("g.abnf", "number = 1*digit\ndigit = %x30-39", 1),
        ("g.jsgf", "#JSGF V1.0;\ngrammar hello;\npublic <a> = hi;", 2),
        ("g.ne", 'main -> "a":+ {% id %}', 1),
        ("g.pl", "s --> np, vp.\nnp --> [it].\nvp --> [is].", 1),
        ("g.txt", "S -> A B\nA B -> b a", 2),
        ("g.py", 'g = CFG.fromstring("""\nS -> a\n""")', 1),
        ("g.tex", r"S \to a S \mid b", 1),
        ("g.txt", "[S [N it] [V is]]", 1),
        ("g.bnf", "<i> ::= GE_RANGE:dataset_n_vars", 1),
        ("g.gr", "S NP VP 1.0\nNP it 1.0", 1),
        ("g.json", '{"origin": ["#pet# naps"], "pet": ["cat"]}', 1),
        ("g.json", '\n```json\n{"all": []}\n```', 2),
        ("g.conllu", "# text = Go\n1\tGo\tgo\tVERB\tVB\t_\t0\troot\t_\t_\n", 2),
        ("g.irtg", "{% for word in words %}\nS! -> r(N)\n  [string] ?1", 1),
    ],
)
def test_another_notation_is_refused_with_the_line_and_what_is_read(name, text, line):
    with pytest.raises(InputError, match=rf"^{name}:{line}: .*\(cfglab reads NLTK's") as caught:
        grammar.from_text(text, name)
    assert "not valid JSON" not in str(caught.value)


def test_in_a_gr_file_an_arrow_may_be_a_word():
    assert meaning(grammar.from_text("1\tS\t-> a\n3\tS\tb", "g.gr")) == {"-> a": 0.25, "b": 0.75}
    assert meaning(grammar.from_text("1 S -> a\n3 S -> b", "g.gr")) == {"a": 0.25, "b": 0.75}


@pytest.mark.parametrize(
    "mark", ["{}", "; {}", "({})", ": {}", "[{}]", "{} ;", "{} // a note", "; {} % a note"]
)
@pytest.mark.parametrize("rule", ["{} -> {}", "{} -> '{}'", "<{}> ::= {}", "{} ::= '{}'"])
@pytest.mark.parametrize("weights", [("0.75", "0.25"), ("3", "1"), ("0,75", "0,25")], ids=str)
def test_a_weight_after_each_rule(rule, mark, weights):
    lines = [
        f"{rule.format('S', word)} {mark.format(weight)}"
        for word, weight in zip(["cats", "dogs"], weights, strict=True)
    ]
    assert meaning(grammar.from_text("\n".join(lines))) == {"cats": 0.75, "dogs": 0.25}


@pytest.mark.parametrize(
    "text, expected",
    [
        ("D -> 0 | 1", {"0": 0.5, "1": 0.5}),
        ("1. S -> a\n2. S -> b", {"a": 0.5, "b": 0.5}),
        ("(1) S -> a\n(2) S -> b", {"a": 0.5, "b": 0.5}),
        ("1 S -> a\n2 S -> b", {"a": 1 / 3, "b": 2 / 3}),
        ("C -> 0.25 | 0.75", {"0.25": 0.5, "0.75": 0.5}),
        ("7 -> 1 2 | 2 1", {"1 2": 0.5, "2 1": 0.5}),
        ("S -> N x\nN -> a 0.75 | b 0.25", {"a x": 0.75, "b x": 0.25}),
        ("S -> ('a' [0.75] | 'b' [0.25])?", {"a": 0.375, "b": 0.125, "": 0.5}),
        ('root ::= "a"{1,3}', {"a": 1 / 3, "a a": 1 / 3, "a a a": 1 / 3}),
        ('root ::= [a-c] | "x"', {"a": 1 / 6, "b": 1 / 6, "c": 1 / 6, "x": 0.5}),
    ],
)
def test_probabilities(text, expected):
    assert meaning(grammar.from_text(text)) == pytest.approx(expected)


def test_each_further_copy_has_the_chance_one_half():
    g = grammar.from_text('root ::= "a"+ "b"*')
    strings = [g.encode(text) for text in ["a", "aa", "ab", "aabb"]]
    assert np.exp(parse.log_prob(g, strings)) == pytest.approx([1 / 4, 1 / 8, 1 / 8, 1 / 32])


def test_only_the_operators_symbols_are_auxiliary():
    g = grammar.from_text('list ::= aux1 ("," aux1)*\naux1 ::= [a-b]')
    for copy in (g, grammar.from_text(g.to_text())):
        own = [name for a, name in enumerate(copy.symbols) if not copy.is_auxiliary(a)]
        assert own == [",", "a", "b", "list", "aux1"] and len(copy.symbols) == 7


def test_nltk_reads_the_rules_of_operators():
    nltk = pytest.importorskip("nltk")
    g = grammar.from_text('root ::= "a"+ [x-y]?')
    assert len(nltk.PCFG.fromstring(g.to_text()).productions()) == len(g.rules)


NAMES = st.text(min_size=1, max_size=4) | st.sampled_from(
    [
        "'s",
        "#",
        "|",
        "->",
        "(",
        "$x$",
        "ไทย",
        "'\"",
        "ε",
        "[1]",
        "\\",
        "%start",
        "1",
        'T"x"',
        "‘",
        ";",
        "//",
        "a.",
        "λ",
        "e\u0301",
        "*",
        "0.5",
    ]
)


@settings(max_examples=100)
@given(NAMES, NAMES, NAMES)
def test_any_name_survives_saving_and_loading(start, inner, word):
    rules = [PlainRule(start, (Symbol(inner + "x", False), Symbol(word, True)), 1.0)]
    rules.append(PlainRule(inner + "x", (Symbol(word, True),), 1.0))
    g = from_rules(rules, "g")
    assert grammar.from_text(g.to_text(), "g") == g
    assert g.encode(g.decode([0, 0])).tolist() == [0, 0]


@pytest.mark.parametrize("name", [";x", "//x", "/*x", "//", ";", "--"])
def test_a_saved_name_may_begin_like_a_comment(name):
    as_start = grammar.from_text(f"{name} -> 'a' B [1.0]\nB -> 'b' [1.0]\n")
    as_child = grammar.from_text(f"S -> 'a' {name} [1.0]\n{name} -> 'b' [1.0]\n")
    assert meaning(as_start) == meaning(as_child) == {"a b": 1}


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
        (b'{"all": [[]]}', ':1: expected "all"'),
        (b'{\n"all": ', ":2: this is not valid JSON"),
        (b"S -> " + b"a|" * 900_000, ": a grammar may have 400,000 rules"),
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


WORDS = [
    *"SAa'|[#ε1\t\n(){\\;",
    "'a'",
    "''",
    "->",
    "[1]",
    "[0]",
    "%start",
    "<S>",
    "::=",
    "\nA ->",
    *'*+?]}=,."',
    "[a-c]",
    "{2}",
    "0.5",
    "/*",
    "//",
]


@settings(max_examples=150)
@given(
    st.sampled_from(["S ->", "<S> ::=", "root ::=", "S =", "1\tS", "(S (", ""]),
    st.lists(st.sampled_from(WORDS)),
)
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
