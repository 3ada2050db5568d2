"""What export writes, as transformers reads it back."""

from dataclasses import replace

import pytest
import torch
from conftest import random_model
from release import pins
from transformers import AutoModelForCausalLM, AutoTokenizer

from cfglab import grammar, runs
from cfglab.extras import export
from cfglab.grammar import InputError

MINI = grammar.load("mini")


@pytest.mark.parametrize(
    "pos, dim, twin_class",
    [
        ("abs", 64, "GPT2LMHeadModel"),
        ("rot", 128, "GPTNeoXForCausalLM"),
        ("rot", 88, "GPTNeoXForCausalLM"),  # a quarter of a head is not whole pairs
    ],
)
def test_the_logits_are_ours(pos, dim, twin_class, tmp_path):
    model = random_model(pos=pos, dim=dim, dropout=0.1).cpu()
    export.save(model, MINI, tmp_path)
    twin = AutoModelForCausalLM.from_pretrained(tmp_path)
    ids = torch.randint(6, (3, model.config.context))
    assert type(twin).__name__ == twin_class
    torch.testing.assert_close(twin(ids).logits, model(ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["abs", "rot"])
def test_an_exported_run_samples_from_its_own_distribution(name, tmp_path):
    printed = pins.call("extras.export", f"{pins.FOLDERS / name} {tmp_path} --checkpoint last")
    assert float(printed.split()[-3]) < 1e-4
    run = runs.load(pins.FOLDERS / name, checkpoint="last")
    twin = AutoModelForCausalLM.from_pretrained(tmp_path)
    prompt = AutoTokenizer.from_pretrained(tmp_path)("3 1", return_tensors="pt")
    assert prompt.input_ids.tolist() == [[run.grammar.bos, 2, 0]]

    torch.manual_seed(0)
    written = twin.generate(
        **prompt, num_return_sequences=8, output_scores=True, return_dict_in_generate=True
    )
    ours = run.model(prompt.input_ids)[0, -1]
    torch.testing.assert_close(written.scores[0][0], ours, atol=1e-4, rtol=0)
    rows = written.sequences.tolist()
    assert len({tuple(row) for row in rows}) > 1
    for row in rows:  # only padding follows an EOS
        assert set(row[row.index(run.grammar.eos) + 1 :]) <= {run.grammar.mask}


@pytest.mark.parametrize(
    "terminals",
    [
        ("1", "2", "3"),
        (" ", "\n", "😀"),
        ("<", "\u0301", "e"),
        ("1", "12", "n't"),
        ("a b", "a␣b", "."),
        ("<eos>", "<bos>", "<unk>"),
        ("a<eos>b", "$A", "<mask>s"),
        ("caf\xe9", "cafe\u0301", "Caf\xe9"),
    ],
)
def test_the_tokenizer_gives_our_ids(terminals, tmp_path):
    g = replace(MINI, terminals=terminals)
    export.save(random_model(pos="abs", layers=1, dim=8).cpu(), g, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = [0, 1, 2, 2, 1, 0, 0]
    assert len(tokenizer) == g.vocab_size
    assert tokenizer(g.decode(ids)).input_ids == [g.bos, *ids]
    assert tokenizer(g.decode([*ids, g.eos])).input_ids == [g.bos, *ids, g.eos]
    assert tokenizer.decode([g.bos, *ids, g.eos], skip_special_tokens=True) == g.decode(ids)
    assert tokenizer(["", g.decode([0])], padding=True).input_ids == [[g.bos, g.mask], [g.bos, 0]]
    if all(len(word) == 1 for word in terminals):
        assert tokenizer(g.decode(ids).replace(" ", "")).input_ids == [g.bos, *ids]
    with pytest.raises(Exception, match="UNK"):
        tokenizer("z")


@pytest.mark.parametrize(
    "settings, part",
    [
        ({"pos": "rel"}, "rel attention"),
        ({"pos": "rel", "causal": False}, "a masked objective"),
        ({"block": "modern"}, "the modern block"),
        ({"canon": True}, "Canon layers"),
        ({"own_layer": torch.nn.LayerNorm}, "a layer of its own"),
    ],
)
def test_a_model_without_a_twin_is_refused(settings, part, tmp_path):
    with pytest.raises(InputError, match=f"which has {part};"):
        export.save(random_model(**settings), MINI, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_folder_with_files_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(InputError, match="is not empty"):
        export.save(random_model(), MINI, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_export_is_not_taken_for_a_damaged_run(tmp_path):
    export.save(random_model(), MINI, tmp_path)
    with pytest.raises(InputError, match="holds a transformers model"):
        runs.load(tmp_path)
