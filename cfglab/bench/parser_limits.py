"""The time and memory that large grammars and long strings take, on generated grammars.

Each case is measured in a fresh process that does not import torch, so its peak memory is the
parser's own, with Python and numpy.

    python -m cfglab bench --only limits
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from cfglab import grammar, parse
from cfglab.grammar import InputError

_SECONDS_ALLOWED = 120


def _right_recursion(tokens: int) -> tuple[str, str]:
    """A grammar's text and a string of it, as for the other cases."""
    return "S -> 'a' S | 'a'", " ".join(["a"] * tokens)


def _large_lexicon(words: int) -> tuple[str, str]:
    """Any sequence of the words, and a string of five."""
    lexicon = " | ".join(f"'w{i}'" for i in range(words))
    return f"S -> S Word | Word\nWord -> {lexicon}", "w0 w1 w2 w3 w4"


def _many_nonterminals(count: int) -> tuple[str, str]:
    """Commands, each a walk down a tree of nonterminals, and a string of five commands.

    Phrase i is a word, or a word before one of its two children, or its first child alone.
    """
    phrases = count - 1
    rules = ["S -> S 'and' P0 | P0"]
    for i in range(phrases):
        word = f"'w{i % 1000}'"
        children = [f"P{child}" for child in (2 * i + 1, 2 * i + 2) if child < phrases]
        options = [word, *(f"{word} {child}" for child in children), *children[:1]]
        rules.append(f"P{i} -> {' | '.join(options)}")
    return "\n".join(rules), " and ".join(["w0 w1 w3"] * 5)


CASES = {  # how each is made, and its size
    "right recursion, tokens": (_right_recursion, 300),
    "a lexicon, words": (_large_lexicon, 20_000),
    "nonterminals": (_many_nonterminals, 4_700),
}


def measure(case: str, size: int) -> dict[str, Any]:
    """The seconds to read the grammar and to parse the string, and the peak memory; or a fault."""
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", "cfglab.bench.parser_limits", case, str(size)]
    try:
        done = subprocess.run(
            command, cwd=root, capture_output=True, text=True, timeout=_SECONDS_ALLOWED
        )
    except subprocess.TimeoutExpired:
        return {"fault": f"stopped after {_SECONDS_ALLOWED} s"}
    if done.returncode != 0:
        last_line = done.stderr.strip().rpartition("\n")[2]
        return {"fault": last_line or f"ended with code {done.returncode}"}
    return json.loads(done.stdout)


def _measure_in_this_process(case: str, size: int) -> dict[str, Any]:
    make, _ = CASES[case]
    text, string = make(size)
    began = time.perf_counter()
    g = grammar.from_text(text)
    read = time.perf_counter()
    (log_prob,) = parse.log_prob(g, [g.encode(string)])
    parse.next_token(g, [g.encode(string)])
    parsed = time.perf_counter()
    return {
        "read_seconds": read - began,
        "parse_seconds": parsed - read,
        "peak_mb": _peak_bytes() / 1e6,
        "log_prob": float(log_prob),
    }


def _peak_bytes() -> int:
    """Linux's own count. That of getrusage would start from the peak of the parent process."""
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kib)


if __name__ == "__main__":
    try:
        print(json.dumps(_measure_in_this_process(sys.argv[1], int(sys.argv[2]))))
    except InputError as error:
        sys.exit(f"refused: {error}")
