"""Bracketed trees, in the spellings of several treebanks."""

import pytest
from test_notation import meaning

from cfglab import grammar
from cfglab.grammar import InputError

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
    assert meaning(grammar.load(tmp_path, min_count=2)) == {"DT NN VBD .": 1}
    with pytest.raises(InputError, match="lower --min_count"):
        grammar.load(path, min_count=3)
    path.write_text(TREES[:-5])
    with pytest.raises(InputError, match="a.mrg: the file ends inside a tree"):
        grammar.load(path)


def test_bookkeeping_and_traces_are_dropped_and_a_leaf_may_have_several_words(tmp_path):
    (path := tmp_path / "a.psd").write_text(
        "( (CODE <page 1>) )\n"
        "( (IP (NP-SBJ *con*) (C 0) (NP *) (NP *T*-1) (NPR New York) (ID it) (NUM 0) (SYM *))\n"
        "  (ID TALE,1.2) )"
    )
    assert meaning(grammar.load(path)) == {"NPR ID NUM SYM": 1}


@pytest.mark.parametrize(
    "layout", ["/* a (b)\n*/\n{}\n/~*\nit (1)\n*~/\n", "<S ID=1>\n{}\n</S>", "s1\t{}\n", "{}\n(())"]
)
def test_what_stands_between_trees_is_skipped(tmp_path, layout):
    (path := tmp_path / "trees").write_text(layout.format("(S (N it) (V is))"))
    assert meaning(grammar.load(path)) == {"N V": 1}


@pytest.mark.parametrize(
    "null",
    [
        "(NP-SBJ *reader+pro*)",
        "(NP-OB1 *を*)",
        "(NP-SBJ *con*-D)",
        "(NP_SBJ *)",
        "(PRO *pro*)",
        "(NP *T*-1=2)",
        "(sn *T*1)",
        "(NP-OB1 *exp*;{RAIN})",
        "(NP *PRO)",
        "(NP (PRO ∅))",
        "(C Ø)",
        "(NP (-NULL- *))",
        "(sn *0*)",
        "(SCON *)",
        "(WHNP-1 0)",
        "(WQP 0)",
        "(SBAR (-NONE- 0) (S (-NONE- *?*)))",
    ],
)
def test_a_null_element_goes(tmp_path, null):
    (path := tmp_path / "trees").write_text(f"(S (N it) {null} (V is))", "utf-8")
    assert meaning(grammar.load(path)) == {"N V": 1}


@pytest.mark.parametrize(
    "label", ["NP-SBJ=1", "NP;*SBJ*", "NP;{ANN}", "NP_SBJ", "NP:SB", "NP|x", "NP##a=b##"]
)
def test_a_function_tag_goes(tmp_path, label):
    (path := tmp_path / "trees").write_text(f"(S ({label} (N it)) (V is))")
    assert grammar.load(path).nonterminals == ("ROOT", "NP", "S")


@pytest.mark.parametrize(
    "trees, tags",
    [
        ("(S (N_PL cats) (RP_EMPH do) (VER:pres nap) (: ;))", "N_PL RP_EMPH VER:pres :"),
        ("(S (NP:SB (ART:NK the) (NN:HD cat)) (V:HD naps))", "ART NN V"),
        ("(S (PU *) (CD 0) (N **) (CC and/OR))", "PU CD N CC"),
        ("(S (NP (-NONE- *)) (NN *))", "NN"),
        ("(S (N (N21 ice) (N22 cream)) (N cone))", "N21 N22 N"),
        ("(S (ADJ (ADJ red) (CONJ or) (ADJ pink)))", "ADJ CONJ ADJ"),
        ("(S (SYM *-*) ($*LRB* *LRB*) (# #))", "SYM $*LRB* #"),
    ],
)
def test_tags_stay(tmp_path, trees, tags):
    (path := tmp_path / "trees").write_text(trees)
    assert meaning(grammar.load(path)) == {tags: 1}


@pytest.mark.parametrize(
    "trees, message",
    [
        ("(S (N a))\n\n(S (L () (N b) (R )))", ":3: write the words ( and ) as -LRB-"),
        ("(S (N a))\n(S (N a) and (N b))", ":2: and has no tag"),
        ("(S (NP the dog) (V barks))", ":1: (NP the dog) has no tag, only the phrase NP"),
        ("(S (NP (N a)))\n(S (NP-SBJ Ann) (V naps))", ":2: (NP-SBJ Ann) has no tag"),
        ("(S (GN Ann) (GN (D a) (N cat)))", ":1: (GN Ann) has no tag, only the phrase GN"),
        ("(S (GN (N cats)))\n(S (GN Ann) (GN Bo))", ":2: (GN Ann) has no tag"),
        ("(S (GN (N cats)))\n(S (GN 0) (V nap))", ":2: (GN 0) has no tag"),
        ("(S (DP the cat) (V naps))", ":1: (DP the cat) has no tag"),
        ("(S (N cats) (AdvP now))", ":1: (AdvP now) has no tag"),
        ("(S (GN the_DT cat_NN1) (GV naps_VVZ))", ":1: (GN the_DT cat_NN1) has word/TAG"),
        ("(S (NP (N cats)) nap/VBP)", ":1: nap/VBP has word/TAG"),
        ("; cats\n(S (NP_SBJ cat/N + s/PL) (VP nap/V))", ":2: (NP_SBJ cat/N + s/PL) has word/TAG"),
    ],
)
def test_what_is_refused_in_a_file_and_alone_in_a_folder(tmp_path, trees, message):
    (path := tmp_path / "trees").write_text(trees)
    for source in (path, tmp_path):
        with pytest.raises(InputError) as caught:
            grammar.load(source)
        assert str(caught.value).startswith(f"{path}{message}")
