"""How a script meets its user: a dataclass becomes its flags, and a fault becomes one line.

Results go to stdout. Notices and progress bars go to stderr.

    @dataclass(frozen=True)
    class Config:
        steps: int = flag(100, "optimiser steps", least=1)

    config = Config(**read_flags(Config, __doc__))
"""

import argparse
import io
import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import MISSING, field, fields
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from tqdm import tqdm

from notation import InputError


def flag(default: Any, text: str, least: float | None = None, positional: bool = False) -> Any:
    """A dataclass field with its help and, for a number, its least value. `...` is no default."""
    default = MISSING if default is ... else default
    return field(default=default, metadata={"help": text, "least": least, "positional": positional})


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def read_flags(cls: type, doc: str | None, argv: Sequence[str] | None = None) -> dict[str, Any]:
    """The fields of the dataclass `cls` that the command line sets, by name."""
    parser = _Parser(
        description=doc,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    hints = get_type_hints(cls)
    for f in fields(cls):
        hint, text = hints[f.name], f.metadata["help"]
        if f.default not in (None, MISSING, ()):
            shown = f.default if isinstance(f.default, tuple) else [f.default]
            text += f" (default: {' '.join(map(str, shown))})"
        options: dict[str, Any] = {"help": text.replace("%", "%%")}
        kind = (get_args(hint) or [hint])[0]  # int, of `int`, `int | None` or `tuple[int, ...]`
        if get_origin(hint) is Literal:
            options["choices"] = get_args(hint)
        elif kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif kind is not str:
            options["type"] = _number(kind, f.metadata.get("least"))
        if get_origin(hint) is tuple:
            options["nargs"] = "+"
        elif f.metadata.get("positional") and f.default is not MISSING:
            options["nargs"] = "?"
        spellings = dict.fromkeys([f"--{f.name}", f"--{f.name.replace('_', '-')}"])
        parser.add_argument(*([f.name] if f.metadata.get("positional") else spellings), **options)
    given = vars(parser.parse_args(argv))
    return {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}


def _number(kind: type, least: float | None) -> Callable[[str], float]:
    def read(text: str) -> float:
        value = kind(text)
        if not abs(value) < 2**63 or value < (-math.inf if least is None else least):
            raise argparse.ArgumentTypeError(f"{text} is out of range (the least is {least})")
        return value

    read.__name__ = kind.__name__  # argparse names the type in its message
    return read


def notice(text: str) -> None:
    if _speaks():
        print(text, file=sys.stderr, flush=True)


def progress(iterable: Any = None, **options: Any) -> tqdm:
    """A bar that shows once work has proved long, and seldom refreshes in a log file."""
    options = {"leave": False, "delay": 2} | options
    return tqdm(iterable, mininterval=0.2 if sys.stderr.isatty() else 10, **options)


def _speaks() -> bool:
    """Under torchrun, one process on each machine says what all of them would."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def run_script(main: Callable[[], None]) -> None:
    """Call a script's main(), and turn a user's fault into one line and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would not write a file in UTF-8
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except InputError as error:
        sys.exit(f"error: {error}" if _speaks() else 0)
    except OSError as error:
        sys.exit(f"error: {error.filename or 'the system'}: {error.strerror or error}")
    except KeyboardInterrupt:
        sys.exit(130)
