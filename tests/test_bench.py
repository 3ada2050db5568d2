import json
import math
import multiprocessing
import os
import signal
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from conftest import script
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from cfglab import grammar, runs, train
from cfglab.bench import command as bench
from cfglab.bench import gpu_check, parser_limits, peers, stages
from cfglab.config import TrainConfig
from cfglab.generate import generate
from cfglab.grammar import InputError
from cfglab.machine import Machine
from cfglab.model import ATTENTION, GPT, Cache, ModelConfig

G = grammar.load("cfg3f")


def ours_and_peer(pos):
    size = bench._model_config(pos, G, bench.BenchConfig(layers=2, dim=64))
    return GPT(size), peers.Transformer(size, G)


@pytest.fixture
def rows_of(monkeypatch, capsys):
    def run(flags):
        monkeypatch.setattr(sys, "argv", ["bench", *flags.split(), "--device", "cpu", "--json"])
        bench.main()
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_the_models_run_beside_their_peers(rows_of):
    rows = rows_of("--only step generate --dim 64 --layers 1 --batch_size 1 --repeats 1")
    assert [(row["task"], row["against"]) for row in rows] == [
        ("training step, abs", "transformers' GPT-2"),
        ("training step, rot", "transformers' GPT-NeoX"),
        ("training step, rel", "transformers' DeBERTa"),
        ("uni attention, 1 row of 4,096", "8 rows of 512"),
        ("generating 64 strings of cfg3f's lengths, rot", "transformers' generate"),
        ("generating 64 strings of 250 tokens, rot", "transformers' generate"),
    ]
    with pytest.raises(InputError, match="no benchmark fly"):
        rows_of("--only fly")


def test_the_parser_runs_beside_nltk_and_itself(rows_of):
    rows = rows_of("--only belief verdicts --data mini --samples 2 --repeats 1")
    assert [(row["task"], row["against"]) for row in rows] == [
        ("symbols above, a string of mini", "its next-token table"),
        ("verdict, a string of mini", "NLTK's left-corner parser"),
    ]
    g = grammar.from_text("S -> a S b | a b")
    verdicts = map(peers.nltk_accepts(g), map(g.encode, ["a a b b", "a a b", "a c"]))
    assert list(verdicts) == [True, False, False]


def test_a_comparison_takes_turns_and_the_median_after_a_warm_up(monkeypatch, capsys):
    clock, order = [0.0], []
    monkeypatch.setattr(bench.time, "perf_counter", lambda: clock[0])

    def side(name, seconds):
        def run():
            order.append(name)
            clock[0] += seconds.pop(0)

        return run

    ours, theirs = bench._median_ms(3, side("a", [99, 1, 2, 9]), side("b", [99, 8, 5, 3]))
    assert "".join(order) == "abababab"
    bench._print_rows([bench._comparison("a task", ours, "a peer", theirs)], as_json=False)
    assert capsys.readouterr().out.splitlines() == [
        "| task | cfglab, ms | against | its ms | ratio |",
        "|---|--:|---|--:|--:|",
        "| a task | 2000 | a peer | 5000 | 2.50 |",
    ]


@pytest.mark.parametrize("pos", ["abs", "rot", "rel"])
def test_each_peer_has_our_size_and_sees_only_the_past(pos):
    ours, peer = ours_and_peer(pos)
    peer.train()

    def matrix_weights(model):  # without the embeddings, which have six rows or 512 and more
        return sum(p.numel() for p in model.parameters() if p.dim() == 2 and 6 < len(p) < 512)

    assert matrix_weights(peer) == matrix_weights(ours) >= 2 * 12 * 64**2
    first, second = peer(torch.tensor([[4, 0, 1, 2], [4, 0, 1, 0]]))
    assert torch.allclose(first[:3], second[:3], atol=1e-6)  # so there is no dropout either
    assert not torch.allclose(first[3], second[3], atol=1e-3)


def test_both_sides_strings_end_at_the_lengths_asked_for():
    torch.manual_seed(0)
    g = grammar.load("cfg3f")
    prompts = torch.full((400, 1), g.bos)
    ours, peer = ours_and_peer("rot")
    ours, peer = ours.eval(), peer.model.eval()
    with bench._ending_at([2, 5, 5, 5], g, ours), bench._ending_at([2, 5, 5, 5], g, peer):
        our_rows, _ = generate(ours, prompts, g.eos, 16)
        their_rows = peer.generate(prompts, do_sample=True, max_new_tokens=15, pad_token_id=g.eos)
    for rows in (our_rows, their_rows):
        lengths = np.array([row.tolist().index(g.eos) - 1 for row in rows])
        assert set(lengths) == {2, 5} and np.mean(lengths == 2) == pytest.approx(0.25, abs=0.07)


def test_the_count_of_arithmetic_is_torchs_less_the_masked_half():
    layers, dim, context = 2, 32, 16
    model = GPT(ModelConfig(6, pos="abs", layers=layers, heads=2, dim=dim, context=context))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, context, dtype=torch.long)).sum().backward()
    masked = layers * 2 * 6 * dim * context / 2  # two products, for half of the keys
    assert gpu_check.flops_per_token(model) == counter.get_total_flops() / context - masked


@pytest.fixture
def forking(monkeypatch):
    """New processes are forked, so they have torch imported already, and see a test's patches."""
    context = multiprocessing.get_context("fork")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: context)
    return context


@pytest.mark.filterwarnings("ignore:.*fork")
def test_every_count_of_processes_supplies_the_same_tokens(monkeypatch, forking):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(bench, "TrainConfig", partial(TrainConfig, batch_size=2, context=16))
    one, two = bench._supply(bench.BenchConfig(data="mini", repeats=1), None)
    assert (one["processes"], two["processes"]) == (1, 2)
    assert one["tokens"] == two["tokens"] == bench._SUPPLY_STEPS * 2 * 16
    assert two["tokens_per_second"] == 2 * two["tokens_per_second_per_process"]


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="it reads Linux's /proc")
def test_the_limits_parse_their_strings_in_a_process_without_torch(monkeypatch):
    for case, size, probability in [
        ("right recursion, tokens", 20, 0.5**20),
        ("a lexicon, words", 50, (0.5 / 50) ** 5),
        ("nonterminals", 8, (0.5 / 4 / 4) ** 5),  # P0 and P1 choose one of four, and P3 ends
    ]:
        found = parser_limits.measure(case, size)
        assert found["log_prob"] == pytest.approx(math.log(probability))
        assert 10 < found["peak_mb"] < 120  # this process, with torch, holds over 200
    monkeypatch.setattr(parser_limits, "_SECONDS_ALLOWED", 0)
    assert parser_limits.measure("nonterminals", 8) == {"fault": "stopped after 0 s"}


def test_the_gpu_check_runs_every_stage_on_the_cpu(tmp_path):
    done = script("bench", "--only gpu --device cpu --json --out", tmp_path)
    printed = [json.loads(line) for line in done.stdout.splitlines()]
    assert json.loads((tmp_path / "gpu_check.json").read_text()) == printed
    assert {record["status"] for record in printed} == {"passed"}
    found = {record["stage"]: record["findings"] for record in printed}
    assert found.keys() == set(gpu_check.STAGES)

    assert found["versions"]["torch"] == torch.__version__
    assert len(found["attention"]) == 2 * len(ATTENTION) + 1
    for errors in found["attention"].values():
        assert errors["float32"]["logits"] == 0 < errors["bfloat16"]["logits"] < 0.1
    assert found["resume"] == {"resumed_from_step": 6, "error": 0}
    assert found["torchrun"]["uncompiled"] == {"nccl": False, "error": pytest.approx(0, abs=1e-6)}
    assert runs.read_config(tmp_path / "torchrun_uncompiled").context % 2 == 1
    for speed in (found["speed_rot"], found["speed_rel"]):
        flops = speed["uncompiled"]["tokens_per_second"] * speed["flops_per_token"]
        assert speed["uncompiled"]["share_of_peak"] == pytest.approx(flops / 989e12)
    learned = found["learn"]
    assert learned["steps"] == learned["planned_steps"] == learned["log"][-1]["step"]
    assert learned["tokens"] == learned["log"][-1]["tokens"]
    assert learned["accuracy"] == 0 and learned["samples"] == 8


def test_a_stage_of_speed_times_only_the_rows_that_fit(tmp_path, monkeypatch):
    shapes = set()
    forward_and_backward = train.accumulate_gradients

    def watched(network, batch, *args):
        shapes.add(batch.inputs.shape)
        return forward_and_backward(network, batch, *args)

    monkeypatch.setattr(train, "accumulate_gradients", watched)
    monkeypatch.setattr(Machine, "rows_that_fit", lambda self, model: 1)  # of the batch's two
    stage = stages.Stage("speed_rel", gpu_check._speed, "cpu", tmp_path, deadline=0, peak_tflops=1)
    assert {"rows": 1} in list(stage.work(stage))
    assert shapes == {(1, 32)}


def test_the_gpu_check_overwrites_no_run_but_its_own(tmp_path):
    (tmp_path / "cfg3f").mkdir()
    (tmp_path / "cfg3f/config.json").write_text("{}")
    with pytest.raises(InputError, match="cfg3f is not a run of this check"):
        next(gpu_check.check("cpu", tmp_path, 1.0))


def fails(stage):
    yield {"before": float("nan")}
    raise RuntimeError("a planted fault")


def hangs(stage):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.alarm(0)
    yield {"began": True}
    time.sleep(60)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_stage_that_fails_or_hangs_costs_only_itself(tmp_path, monkeypatch, forking):
    monkeypatch.setitem(gpu_check._WORK, "resume", fails)
    monkeypatch.setattr(stages, "SECONDS_TO_STOP", 1)
    others = set(forking.active_children())

    earlier = list(gpu_check.check("cpu", tmp_path, 1.0, ["versions"]))
    later = list(gpu_check.check("cpu", tmp_path, 1.0, ["versions", "resume"]))
    assert json.loads((tmp_path / "gpu_check.json").read_text()) == earlier + later
    failed, passed = sorted(later, key=lambda record: record["stage"])
    assert (failed["status"], passed["status"]) == ("failed", "passed")
    assert failed["findings"] == {"before": None}
    assert failed["last_output"][-1] == "RuntimeError: a planted fault"

    stage = stages.Stage("torchrun", hangs, "cpu", tmp_path, time.time() + 0.5, peak_tflops=1)
    (late,) = stages.run_side_by_side([stage])
    assert late["status"] == "timed out"
    for process in set(forking.active_children()) - others:
        process.join(10)
        assert process.exitcode == -signal.SIGKILL
    with pytest.raises(InputError, match="there is no stage fly"):
        next(gpu_check.check("cpu", tmp_path, 1.0, ["fly"]))


def test_the_attention_stage_sees_a_fault_in_bfloat16_alone(tmp_path, monkeypatch):
    def extend(cache, name, new, rightly=Cache.extend):  # it forgets the order of the tokens
        whole = rightly(cache, name, new)
        return whole.flip(2) if name == "v" and whole.dtype == torch.bfloat16 else whole

    monkeypatch.setattr(Cache, "extend", extend)
    stage = stages.Stage(
        "attention", gpu_check._attention, "cpu", tmp_path, deadline=0, peak_tflops=1
    )
    with pytest.raises(RuntimeError, match="gpt2 rel in bfloat16") as fault:
        list(gpu_check._attention(stage))
    assert "float32" not in str(fault.value) and "masked" not in str(fault.value)


def test_the_gpu_check_keeps_to_nine_minutes():
    deadlines = list(gpu_check._GROUPS.values())
    starting_python = 15
    assert deadlines == sorted(deadlines)
    assert starting_python + deadlines[-1] + stages.SECONDS_TO_STOP < 9 * 60
    to_learn = gpu_check._SECONDS_TO_LEARN + gpu_check._SECONDS_TO_SCORE
    assert deadlines[-1] - deadlines[-2] >= to_learn
