"""Output that the commands share."""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import TextIO

from checked_nccl._reports.wording import printable, printable_lines

# GitHub's runner obeys these wherever they turn up in a step's output.
_RUNNER_COMMAND = re.compile(r"(?<=##)\[|^\s*:(?=:)", re.MULTILINE)

BOLD, RED, GREEN, YELLOW, CYAN = "1", "1;31", "32", "1;33", "36"


class UsageError(Exception):
    """The command cannot do what it was asked to. The message says why."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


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


def show_report(text: str, *, colour: str, stream: TextIO) -> None:
    """`colour` is the headline's."""
    headline, *rest = printable_lines(text).split("\n")
    body = re.sub(
        r"(?<=^  )(?:note|help):|(?<= )\^+(?= |$)",
        lambda found: paint(found[0], RED if "^" in found[0] else CYAN, stream),
        "\n".join(rest),
        flags=re.MULTILINE,
    )
    show(f"{paint(headline, colour, stream)}\n{body}".rstrip(), stream)


def on_github() -> bool:
    return os.getenv("GITHUB_ACTIONS") == "true"


def write_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
