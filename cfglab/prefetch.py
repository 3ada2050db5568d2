"""Make the next pieces of work while the current one is in use, so that a GPU never waits.

With workers, `make` and what it returns are pickled.
"""

import itertools
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import TypeVar

from cfglab.cli import OwnFault

_T = TypeVar("_T")


def ahead(make: Callable[[int], _T], first: int, workers: int) -> Generator[_T, None, None]:
    """make(first), make(first + 1), and so on, by so many processes, or else by one thread."""
    pool: Executor = ThreadPoolExecutor(1)
    if workers:
        spawn = multiprocessing.get_context("spawn")  # a forked worker would hold the folder's lock
        pool = ProcessPoolExecutor(workers, spawn, initializer=_follow_the_trainer)
    try:
        with pool:
            orders = (pool.submit(make, n) for n in itertools.count(first))
            under_way = deque(itertools.islice(orders, max(workers, 1)))
            while True:
                made = under_way.popleft().result()
                under_way.append(next(orders))
                yield made
    except BrokenExecutor:
        raise OwnFault(
            "a process that makes batches has died, perhaps for lack of memory; "
            "add --workers 0 to continue from the last checkpoint without them"
        ) from None


def _follow_the_trainer() -> None:
    """A worker leaves Ctrl-C to the trainer, which saves first, and ends if the trainer dies."""
    if hasattr(os, "setsid"):
        os.setsid()  # out of the group to which a terminal or torchrun sends its signals
    trainer = multiprocessing.parent_process()
    assert trainer is not None

    def end_with_the_trainer() -> None:
        trainer.join()
        os._exit(0)

    threading.Thread(target=end_with_the_trainer, daemon=True).start()
