"""Save a long fit of the probes from time to time, so that the same call can resume it."""

import hashlib
import logging
import time
from pathlib import Path

import torch
from torch import nn

from cfglab import checkpoints
from cfglab.grammar import InputError

_LEAST_SECONDS_BETWEEN_SAVES = 30
_SHARE_OF_TIME_FOR_SAVING = 0.02  # at the paper's size the file is over a gigabyte


class ProgressFile:
    """The probes and their optimiser. `about` is all that decides the fit, apart from the model."""

    def __init__(
        self,
        path: Path,
        about: object,
        probes: nn.Module,
        optimizer: torch.optim.Optimizer,
        steps: int,
    ) -> None:
        self.path = Path(path)
        self.about = hashlib.sha256(repr(about).encode()).hexdigest()
        self.probes = probes
        self.optimizer = optimizer
        self.steps = steps
        self.next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN_SAVES
        # The model is only a callable, so it is recognised by its mean states on the same strings.
        means = [buffer for name, buffer in probes.named_buffers() if name.endswith(".mean")]
        self.mean_states = torch.cat(means).cpu()

    def resume(self) -> int:
        """Load the file if it holds this very fit, and return the number of steps done."""
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            return 0
        try:
            saved = checkpoints.read(self.path)
            same_settings = saved["about"] == self.about
        except (InputError, KeyError):
            raise InputError(
                f"{self.path} is damaged, or is not a probe's progress; delete it to fit again"
            ) from None
        if not same_settings or not self._is_same_model(saved["mean_states"]):
            message = f"{self.path} is of another model, settings or version; fitting afresh"
            logging.getLogger("cfglab").warning(message)
            return 0
        self.probes.load_state_dict(saved["probes"])
        self.optimizer.load_state_dict(saved["optimizer"])
        return saved["step"]

    def _is_same_model(self, mean_states: torch.Tensor) -> bool:
        ours = self.mean_states
        return ours.shape == mean_states.shape and torch.allclose(ours, mean_states, atol=1e-5)

    def save_if_due(self, steps_done: int) -> None:
        started = time.monotonic()
        if started < self.next_save and steps_done < self.steps:
            return
        state = {
            "about": self.about,
            "mean_states": self.mean_states,
            "probes": self.probes.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "step": steps_done,
        }
        checkpoints.write(self.path, state)
        cost = time.monotonic() - started
        wait = max(_LEAST_SECONDS_BETWEEN_SAVES, cost / _SHARE_OF_TIME_FOR_SAVING)
        self.next_save = time.monotonic() + wait
