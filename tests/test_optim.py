import math

import pytest
import torch
from conftest import random_model

import optim
from config import TrainConfig
from train import summed_loss


def test_the_default_is_the_papers_recipe():
    config, model = TrainConfig(), random_model(pos="rel")
    (adamw,) = optim.create(model, config)
    assert (adamw.defaults["lr"], adamw.defaults["betas"]) == (3e-4, (0.9, 0.98))
    decays = {p: group["weight_decay"] for group in adamw.param_groups for p in group["params"]}
    assert decays == {p: 0.1 * (p.dim() == 2) for p in model.parameters()}
    assert [optim.schedule(config, s) for s in (0, 25_000, 99_999)] == [1, 0.75, 1e-5]
    assert (config.batch_size, config.context, config.windows) == (96, 512, "random")


def test_the_truth_minimises_the_loss_with_its_penalty():
    targets = torch.tensor([[[0.25, 0.75, 0], [0, 0, 0]]])  # a token, and padding
    logits = torch.tensor([[[0.25, 0.75, 1e-20], [0.2, 0.3, 0.5]]]).log().requires_grad_()
    summed_loss(logits, targets, 3).backward()
    assert logits.grad.abs().max() < 1e-6
    even = torch.zeros(1, 2, 3)
    assert summed_loss(even, targets, 3) == pytest.approx(math.log(3) + 3 * 1 / 3)


def test_the_penalty_spares_what_comes_before_a_windows_first_bos():
    targets, even = torch.eye(4)[None, [0, 0, 0]], torch.zeros(1, 3, 4)
    inputs = torch.tensor([[0, 2, 0]])  # the vocabulary is one terminal, EOS, BOS and MASK
    assert summed_loss(even, targets, 1, inputs) == pytest.approx(3 * math.log(4) + 2 * 3 / 4)


def test_warm_up_and_cool_down():
    config = TrainConfig(steps=10, warmup=3, cooldown=0.4)
    expected = [0.25, 0.5, 0.75, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert [optim.schedule(config, s) for s in range(10)] == pytest.approx(expected)
    assert optim.schedule(TrainConfig(steps=10, cooldown_power=2), 5) == 0.25


def test_soap_solves_a_badly_conditioned_problem_that_adam_cannot():
    torch.manual_seed(0)
    a, b = (torch.linalg.qr(torch.randn(n, n)).Q * torch.logspace(0, -1.3, n) for n in (8, 12))
    goal, errors = torch.randn(8, 12), []
    for kind in (optim.Soap, torch.optim.Adam):
        optimizer = kind([w := torch.zeros(8, 12, requires_grad=True)], 0.1)
        for _ in range(400):
            optimizer.zero_grad()
            (a.T @ (w - goal) @ b).square().sum().backward()
            optimizer.step()
        errors.append((w - goal).square().mean())
    assert errors[0] < errors[1] / 10
