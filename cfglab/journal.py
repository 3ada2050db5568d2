"""What the training loop keeps: held-out scores, checkpoints and the curve, and a way to stop.

The loop tells its Journal of each step, and the Journal does whatever is due. Under torchrun every
process has one, and only the first touches the run folder.

    with Journal(folder, model, g, config, machine) as journal:
        train.plain_loop(model, g, config, machine, journal)
"""

import copy
import json
import math
import sys
import time
from contextlib import ExitStack
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from cfglab import checkpoints, files, formats, optim, runs, scoring
from cfglab.batches import Batch
from cfglab.cli import InputError, notice, progress
from cfglab.config import TrainConfig
from cfglab.grammar import Grammar
from cfglab.machine import Machine, stop_signals
from cfglab.model import GPT
from cfglab.reports import training

_SECONDS_BETWEEN_CURVES = 5  # or drawing would slow a run that is evaluated often
_SECONDS_TO_JUDGE_THE_PACE = 20


class Journal:
    def __init__(
        self, folder: Path, model: GPT, g: Grammar, config: TrainConfig, machine: Machine
    ) -> None:
        """Load the folder's last checkpoint into the model, if it has one."""
        self.folder = folder
        self.model = model
        self.config = config
        self.machine = machine
        # Only the first process loads the weights. machine.prepare copies them to the others.
        self._checkpoint = machine.on_first(self._load_last)
        self.step: int = self._checkpoint["step"]  # how many have been taken
        self.tokens: int = self._checkpoint["tokens"]
        machine.on_first(lambda: training.print_plan(folder, model, g, config, machine, self.step))
        self._held_out = scoring.held_out(g, config) if machine.first else None
        self._last_drawn = time.monotonic()
        self._pace_from: tuple[float, float] | None = None  # a time, and the steps taken by then
        self._has_judged_pace = False
        # Of the training steps alone, without scoring and saving:
        self._processor_seconds = 0.0
        self._steps_timed = 0
        self._step_began: float | None = None  # None in the first step, which may compile

    def _load_last(self) -> dict[str, Any]:
        """The last checkpoint. The log's lines that came after it are dropped."""
        checkpoint: dict[str, Any] = {"step": 0, "tokens": 0, "optimizers": []}
        last = self.folder / "last.pt"
        best = self.folder / "best.pt"
        try:
            if last.exists():
                checkpoint = checkpoints.restore(last, self.model)
            elif best.exists():  # which may stay the best, so it too must fit today's code
                checkpoints.restore(best, copy.deepcopy(self.model))
        except formats.DamagedError as error:
            way_on = runs.way_on(self.folder, "last")
            raise InputError(f"{error}; --overwrite trains afresh, and {way_on}") from None
        self._best_loss = checkpoints.read(best)["loss"] if best.exists() else math.inf
        step = checkpoint["step"]
        self._log = [line for line in runs.read_log(self.folder) if line["step"] <= step]

        origin = runs.described(self.folder).get("origin", {})
        return checkpoint | {"first_batch": origin.get("first_batch", 0)}

    def __enter__(self) -> "Journal":
        self._stack = ExitStack()
        self._signals = self._stack.enter_context(stop_signals())
        style: dict[str, Any] = {"unit": "step", "leave": True, "delay": 0, "smoothing": 0.05}
        is_hidden = not self.machine.first
        self._bar = progress(total=self.config.steps, initial=self.step, disable=is_hidden, **style)
        self._stack.enter_context(self._bar)
        return self

    def __exit__(self, fault: type | None, *details: object) -> None:
        with self._stack:
            if fault is None:
                self._stop_if_asked()

    # What the loop calls

    def resume(self, optimizers: list[Optimizer]) -> tuple[int, int]:
        """Give the optimisers their saved state. Returns the numbers of the next step and batch."""
        self._optimizers = optimizers
        states = self._checkpoint.pop("optimizers")
        if states:  # --init_from gives only the weights
            optim.load_state(optimizers, states)
        # Under --init_from, the batches follow the source's.
        return self.step, self._checkpoint["first_batch"] + self.step

    def before_pass(self, share_of_step: float) -> None:
        """A large model's step can take minutes, so this comes before each micro-batch."""
        self._stop_if_asked()
        self._judge_pace(self.step + share_of_step)

    def after_step(self, batch: Batch, summed_loss: Tensor) -> None:
        config, machine = self.config, self.machine
        self.step += 1
        if self._step_began is not None:
            self._processor_seconds += time.process_time() - self._step_began
            self._steps_timed += 1
        # A masked LM reads every token, though few of them are targets.
        tokens_read = batch.inputs.numel() if config.objective == "masked" else batch.tokens
        self.tokens += int(machine.total(tokens_read))
        self._bar.update()

        finished = self.step == config.steps
        if self.step % 50 == 0:  # seldom, since reading the loss makes the host wait for a GPU
            self._require_finite(machine.total(summed_loss.item()))
        if self.step % config.eval_every == 0 or finished:
            train_loss = machine.total(summed_loss.item()) / max(machine.total(batch.tokens), 1)
            machine.on_first(lambda: self._score(train_loss))
        if self.step in config.snapshots:
            machine.on_first(lambda: self._save(f"step{self.step}", {"step": self.step}))
        if self.step % config.save_every == 0 or finished:
            machine.on_first(self._save_last)
        self._step_began = time.process_time()

    # What may be due

    def _score(self, train_loss: float) -> None:
        """Add a line to the log, and keep the model if its held-out loss is the lowest so far."""
        assert self._held_out is not None
        scores = scoring.on_held_out(self.model, self.config, self._held_out)
        self._require_finite(scores["loss"])
        line = {"step": self.step, "tokens": self.tokens, "train_loss": train_loss} | scores
        if line["loss"] < self._best_loss:
            self._save("best", line)
            self._best_loss = line["loss"]
        self._log.append(line)
        lines = [json.dumps(line) + "\n" for line in self._log]
        files.write_text(self.folder / "log.jsonl", "".join(lines))

        shown = f"loss {line['loss']:.5f}" if line["kl"] is None else f"KL {line['kl']:.5f}"
        self._bar.set_postfix_str(shown, refresh=False)
        # Without matplotlib, the run's last drawing alone says that it is missing.
        is_due = time.monotonic() - self._last_drawn >= _SECONDS_BETWEEN_CURVES
        if is_due and find_spec("matplotlib"):
            training.draw_curve(self.folder / "curve.png", self.config, self._log, self._ngram_kl)
            self._last_drawn = time.monotonic()

    @cached_property
    def _ngram_kl(self) -> float | None:
        assert self._held_out is not None
        return scoring.ngram_kl(self.config, self._held_out)

    def _save_last(self) -> None:
        state = optim.state(self._optimizers)
        self._save("last", {"step": self.step, "tokens": self.tokens, "optimizers": state})
        if self._steps_timed:
            seconds = self._processor_seconds / self._steps_timed
            files.write_json(self.folder / "pace.json", {"processor_seconds_per_step": seconds})

    def _save(self, name: str, state: dict[str, Any]) -> None:
        self._require_finite(float(sum(p.detach().sum() for p in self.model.parameters())))
        checkpoints.save(self.folder / f"{name}.pt", self.model, state)

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise InputError(
                f"training diverged: the loss or the weights are {value} at step {self.step}. "
                "The checkpoints are from before that; try a lower learning rate"
            )

    def _stop_if_asked(self) -> None:
        """Save and exit if any process has had Ctrl-C or the like. All must call this together."""
        if self.machine.total(len(self._signals)) == 0:
            return
        self.machine.on_first(self._save_last)
        self._bar.close()
        again = "the same command"
        if self.config.overwrite:
            again += " without --overwrite"
        notice(f"stopped and saved at step {self.step}; run {again} to continue")
        # 130 is the exit code for Ctrl-C. Only the first process gives it: if another did so
        # sooner, torchrun would kill the first before it had printed its notice.
        sys.exit(130 if self.machine.first else 0)

    def _judge_pace(self, steps_taken: float) -> None:
        """Say once how long the rest will take, if that is over an hour."""
        if self._has_judged_pace or steps_taken == self._checkpoint["step"]:
            return  # the first pass is left out, since it may compile
        now = time.monotonic()
        if self._pace_from is None:
            self._pace_from = (now, steps_taken)
        began, steps_then = self._pace_from
        if now - began >= _SECONDS_TO_JUDGE_THE_PACE:
            self._has_judged_pace = True
            seconds_per_step = (now - began) / (steps_taken - steps_then)
            seconds_left = seconds_per_step * (self.config.steps - steps_taken)
            if seconds_left > 3600:
                self._bar.clear()
                notice(training.long_run_text(seconds_left, self.machine.device.type))
