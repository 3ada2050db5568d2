"""What export writes, as transformers reads it back."""

import errno
import os
from dataclasses import replace

import pytest
import torch
from conftest import random_model
from release import pins
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, pipeline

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
    printed = pins.call("export", f"{pins.FOLDERS / name} {tmp_path} --checkpoint last")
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
    assert tokenizer.decode([g.bos, *ids, g.eos]) == g.decode([g.bos, *ids, g.eos])
    assert tokenizer.decode([g.bos, *ids, g.eos], skip_special_tokens=True) == " " + g.decode(ids)
    assert tokenizer(["", g.decode([0])], padding=True).input_ids == [[g.mask, g.bos], [g.bos, 0]]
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


@pytest.mark.parametrize("pos", ["abs", "rot"])
def test_unlike_prompts_in_a_batch_and_in_a_pipeline(pos, tmp_path):
    g = replace(MINI, terminals=("fox", "red", "sees"))
    model = random_model(pos=pos).cpu()
    export.save(model, g, tmp_path)
    twin = AutoModelForCausalLM.from_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    prompts = ["red", "red red fox sees", ""]
    ours = torch.stack([model(torch.tensor([[g.bos, *g.encode(x)]]))[0, -1] for x in prompts])

    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    written = twin.generate(**batch, output_scores=True, return_dict_in_generate=True)
    torch.testing.assert_close(written.scores[0], ours, atol=1e-4, rtol=0)

    scores = []  # after the temperature and any cut-off
    write = pipeline("text-generation", model=str(tmp_path))
    generate = write.model.generate

    def watched(**options):
        found = generate(**options, output_scores=True, return_dict_in_generate=True)
        scores.append(found.scores[0])
        return found.sequences

    write.model.generate = watched
    found = write(prompts, batch_size=3, suppress_tokens=[g.eos, g.bos, g.mask])
    torch.testing.assert_close(scores[0][:, :3], ours[:, :3], atol=1e-4, rtol=0)
    for prompt, (output,) in zip(prompts, found, strict=True):
        words = output["generated_text"].split()
        assert set(words) <= set(g.terminals)
        assert len(words) == len(prompt.split()) + model.config.context - 5


def test_a_model_that_computes_something_else_is_refused(tmp_path):
    model = random_model()
    model.blocks[0].attention.register_forward_hook(lambda _, __, y: y.tanh())
    with pytest.raises(InputError, match="differ from this model's"):
        export.save(model, MINI, tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "owner, name", [(PreTrainedTokenizerFast, "save_pretrained"), (os, "fsync")]
)
def test_a_full_disk_leaves_no_part_of_an_export(owner, name, tmp_path, monkeypatch):
    calls = []

    def filling(*_):
        calls.append(name)
        if name == "save_pretrained" or len(calls) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(owner, name, filling)
    with pytest.raises(InputError, match="could not write .*No space left"):
        export.save(random_model(), MINI, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_folder_with_files_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(InputError, match="is not empty"):
        export.save(random_model(), MINI, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_export_is_not_taken_for_a_damaged_run(tmp_path):
    export.save(random_model(), MINI, tmp_path)
    with pytest.raises(InputError, match="holds a transformers model"):
        runs.load(tmp_path)
