"""Wording and output that the commands share. Users' text passes through `printable`."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

# Controls, marks that reorder text, and what XML or UTF-8 cannot hold.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# GitHub's runner obeys these wherever they turn up in a step's output.
_RUNNER_COMMAND = re.compile(r"(?<=##)\[|^\s*:(?=:)", re.MULTILINE)
_MOST_RUNS = 6

BOLD, RED, GREEN, YELLOW, CYAN = "1", "1;31", "32", "1;33", "36"


class UsageError(Exception):
    """The command cannot do what it was asked to. The message says why."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def printable(text: object) -> str:
    """One line, in which every character stands for itself."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rank_list(ranks: Iterable[int], most_runs: int = _MOST_RUNS) -> str:
    """Ranks as the reports spell them: "ranks 0-1,3"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] + 1 == rank:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    if len(parts) > most_runs:
        parts[most_runs:] = [f"... ({len(ordered)} in all)"]
    return ("rank " if len(ordered) == 1 else "ranks ") + ",".join(parts)


def ending(status: int) -> str:
    """How a process ended, from a status that is negative for a signal."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def paint(text: str, colour: str, stream: TextIO) -> str:
    wanted = stream.isatty() and not os.getenv("NO_COLOR") and os.getenv("TERM") != "dumb"
    return f"\x1b[{colour}m{text}\x1b[0m" if wanted else text


def show(text: str, stream: TextIO) -> None:
    """Print text that is printable already."""
    if on_github():
        text = _RUNNER_COMMAND.sub(lambda found: f"{found[0][:-1]}\\x{ord(found[0][-1]):x}", text)
    print(text, file=stream, flush=True)


def say(message: str) -> None:
    show(f"checked_nccl: {printable(message)}", sys.stderr)


def show_report(text: str, *, warning: bool, stream: TextIO) -> None:
    headline, *rest = printable_lines(text).split("\n")
    body = re.sub(
        r"(?<=^  )(?:note|help):|(?<= )\^+(?= |$)",
        lambda found: paint(found[0], RED if "^" in found[0] else CYAN, stream),
        "\n".join(rest),
        flags=re.MULTILINE,
    )
    show(f"{paint(headline, YELLOW if warning else RED, stream)}\n{body}".rstrip(), stream)


def on_github() -> bool:
    return os.getenv("GITHUB_ACTIONS") == "true"


def write_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
