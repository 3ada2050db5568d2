"""Train a GPT on a grammar, on one device or under torchrun (Appendix A.3).

Each step takes a batch of fresh strings, predicts every next token, and lowers the cross-entropy.
The defaults are the paper's. The same command again continues a run that was stopped.

    python train.py --preset demo
    python train.py --preset laptop
    torchrun --nproc_per_node=4 train.py --data cfg3f --pos rel

The flags and the presets are in cfglab/config.py, the batches in cfglab/batches.py (begin with its
get_batch), and the optimisers in cfglab/optim.py.
"""

import math
from collections.abc import Generator
from contextlib import ExitStack, closing

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cfglab import optim, request, robust, scoring
from cfglab.batches import Batch, batches
from cfglab.cli import InputError, read_flags, run_script
from cfglab.config import TrainConfig
from cfglab.grammar import Grammar
from cfglab.journal import Journal
from cfglab.machine import Machine, process_count, sharing_gradients, start
from cfglab.model import GPT
from cfglab.strings import limited_grammar


def plain_loop(
    model: GPT,
    g: Grammar,
    config: TrainConfig,
    machine: Machine | None = None,
    journal: Journal | None = None,
) -> None:
    """All of training. The last two arguments are optional, and main() gives both.

    `machine` is the device, and the other processes under torchrun. `journal` scores and saves the
    model along the way, and knows at which step a stopped run goes on.
    """
    machine = machine or Machine(next(model.parameters()).device)
    network = machine.prepare(  # the same model, compiled and shared between processes
        model.train(),
        compile=config.compile,
        dynamic=config.windows == "aligned",
        all_weights_used=config.layer is None,
    )
    optimizers = optim.create(model, config, bfloat16=machine.bfloat16)
    first_step = 0
    first_batch = 0
    if journal:
        first_step, first_batch = journal.resume(optimizers)

    with closing(own_batches(g, config, first_batch, machine)) as data:
        for step in range(first_step, config.steps):
            if config.dropout or config.layer:  # so that a restart draws the same random numbers
                torch.manual_seed(hash((config.seed, step, machine.rank)))
            batch = next(data)
            loss = accumulate_gradients(network, batch, config, machine, step, journal)
            optim.step(optimizers, config, step)  # sets the rate, updates, and clears the gradients
            if journal:
                journal.after_step(batch, loss)


def accumulate_gradients(
    network: nn.Module,
    batch: Batch,
    config: TrainConfig,
    machine: Machine,
    step: int = 0,
    journal: Journal | None = None,
) -> Tensor:
    """The forward and the backward pass, in micro-batches that fit. Returns the summed loss."""
    rows = len(batch.inputs)
    passes = math.ceil(rows / (config.micro_batch or rows))
    inputs = machine.send(batch.inputs).tensor_split(passes)
    targets = machine.send(batch.targets).tensor_split(passes)
    # The penalty may grow, since one that is high from the start slows learning.
    penalty = config.invalid_penalty * config.penalty_growth ** (step / config.steps)
    # DDP averages the processes' gradients, so multiply by their number for a mean over all tokens.
    to_mean = machine.processes / batch.usual_tokens

    total = torch.zeros((), device=machine.device)
    for n in range(passes):
        if journal:
            journal.before_pass(n / passes)
        with sharing_gradients(network, now=n == passes - 1):
            with machine.autocast():
                logits = network(inputs[n])  # (B, T, vocabulary)
            loss = summed_loss(logits.float(), targets[n], penalty, inputs[n])
            (loss * to_mean).backward()
        total += loss.detach()
    return total


def summed_loss(
    logits: Tensor, targets: Tensor, invalid_penalty: float = 0.0, inputs: Tensor | None = None
) -> Tensor:
    """Cross-entropy against (B, T) tokens, or against (B, T, vocabulary) true distributions.

    The penalty, which the paper lacks, is the probability given to impossible tokens. The true
    distribution gives them 0, so it still minimises the loss.
    """
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1), reduction="sum")
    if not invalid_penalty:
        return loss

    # With a penalty, the targets are distributions. On padding, they are all zeros.
    not_padding = targets.any(dim=2, keepdim=True)
    impossible = (targets == 0) & not_padding  # (B, T, vocabulary)
    if inputs is not None:
        # Before a row's first BOS, what is impossible depends on tokens that the model cannot see.
        vocab_size = logits.size(2)
        bos = vocab_size - 2  # the vocabulary ends with BOS and MASK
        after_first_bos = (inputs == bos).cumsum(dim=1) > 0
        impossible &= after_first_bos[:, :, None]
    probabilities = logits.softmax(dim=2)
    return loss + invalid_penalty * (probabilities * impossible).sum()


def own_batches(
    g: Grammar, config: TrainConfig, first: int, machine: Machine
) -> Generator[Batch, None, None]:
    """This process's rows of each batch, from batch number `first` on."""
    if config.targets == "informed":  # the clean strings are parsed, and then get their mistakes
        train_g = limited_grammar(g, config)
    else:
        train_g = training_grammar(g, config)
    return batches(
        train_g,
        config,
        first,
        rank=machine.rank,
        processes=machine.processes,
        mistake_rate=robust.RATES["t_random"],
    )


def training_grammar(g: Grammar, config: TrainConfig) -> Grammar:
    """The grammar of the training strings: that of the held-out ones, unless they are perturbed."""
    g = limited_grammar(g, config)
    if config.perturb == "none":
        return g
    return robust.perturb(g, config.perturb, config.gamma)


def main() -> None:
    asked = request.read(read_flags(TrainConfig, __doc__))
    config = asked.config
    train_g = training_grammar(asked.grammar, config)
    folder = request.folder_for(config, train_g.name)
    if config.batch_size % process_count():
        raise InputError(
            f"{process_count()} processes cannot share --batch_size {config.batch_size}"
        )

    with ExitStack() as until_the_end:  # the folder stays locked after the other processes end
        with start(config.device, config.precision) as machine:
            request.require_newest_copy(folder, config, machine)
            machine.on_first(lambda: until_the_end.enter_context(request.lock(folder)))
            config, g = machine.on_first(lambda: request.begin(folder, asked))
            is_finished = machine.on_first((folder / "train.json").exists)
            if not is_finished:
                model = request.first_model(config, g).to(machine.device)
                config = request.fitted_to(machine, config, model)
                with Journal(folder, model, g, config, machine) as journal:
                    plain_loop(model, g, config, machine, journal)
        if machine.first:
            machine.take_all_cores()
            scoring.conclude(folder, config, machine.device)


if __name__ == "__main__":
    run_script(main)
