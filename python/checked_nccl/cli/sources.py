"""Finds the lines of code that a frame points at."""

import functools
import os
import tokenize
from pathlib import Path, PurePosixPath

_LARGEST_FILE = 4 << 20
_LINES_AROUND = 3


class Sources:
    """Reads Python files only, so that a foreign trace cannot put any file into a shared page."""

    def __init__(self, moved_to: Path | None) -> None:
        self._moved_to = moved_to
        self._file = functools.cache(self._find)

    def around(self, file: str, line: int) -> dict[int, str]:
        """Lines by number; none if that line cannot be found."""
        lines = self._file(file)[0]
        if not 1 <= line <= len(lines):
            return {}
        numbers = range(max(line - _LINES_AROUND, 1), min(line + _LINES_AROUND, len(lines)) + 1)
        return {number: lines[number - 1].rstrip().expandtabs() for number in numbers}

    def changed_after(self, file: str, unix_ns: int) -> bool:
        return self._file(file)[1] > unix_ns

    def _find(self, file: str) -> tuple[list[str], int]:
        parts = PurePosixPath(file.lstrip("/")).parts
        root = self._moved_to
        moved = [root.joinpath(*parts[skip:]) for skip in range(len(parts))] if root else []
        for path in (*moved, Path(file)):
            try:
                python = os.path.realpath(path).endswith(".py") and path.is_file()
                if python and path.stat().st_size <= _LARGEST_FILE:
                    with tokenize.open(path) as text:
                        # The time of a fresh checkout says nothing about its content.
                        return text.readlines(), 0 if path in moved else path.stat().st_mtime_ns
            except (OSError, SyntaxError, ValueError):
                continue
        return [], 0
