"""Spells things as the reports do. Users' text passes through `printable`."""

import re
import signal
from collections.abc import Iterable

# Controls, marks that reorder text, and what XML or UTF-8 cannot hold.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: object) -> str:
    """One line, in which every character stands for itself."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    return f"{seconds:,.{1 if seconds < 10 else 0}f} s"


def rank_list(ranks: Iterable[int], most_runs: int = 6) -> str:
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
