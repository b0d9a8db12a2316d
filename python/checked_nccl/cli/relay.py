"""Passes a job's stderr on, without the echoes of a finding.

A finding is echoed by each rank's traceback and by the launcher's own. Its file is written before
any of them, so output is untouched until there is one.
"""

import contextlib
import fcntl
import os
import re
import select
import sys
import termios
import time
import tty
from pathlib import Path

from checked_nccl._reports.following import NewReports
from checked_nccl._reports.saved import Report

_QUIET_S = 0.5
_LONGEST_HOLD_S = 3
_MOST_HELD = 1 << 20

# torch puts "[rank3]: " before an uncaught exception's lines, unless empty, and writes all at once.
_RANKS_TRACEBACK = re.compile(r"(\[rank\d+\]:) Traceback .*\n(?:\n*\1.*\n)*")
_TRACEBACK = r"Traceback \(most recent call last\):\n(?:(?:\[rank\d+\]:)?  .*\n)+"
_SPAWNS = rf"{_TRACEBACK}[\w.]+\.ProcessRaisedException: \n\n-- Process .*\n"
# Only torchrun knows which signal has killed a rank, so that line stays.
_TORCHRUNS = re.compile(
    r"^[WE]\d{4} [\d:.]+ \d+ \S*torch/distributed/elastic/multiprocessing/"
    r"(?:api|errors/error_handler)\.py:\d+\] "
    r"(?!failed \(exitcode: -).*\n"
    rf"|{_TRACEBACK}[\w.]+\.ChildFailedError: \n=+\n(?:.*\n)+?=+\n",
    re.MULTILINE,
)


def without_echoes(text: str, reports: list[Report]) -> str:
    def unless_echo(found: re.Match[str]) -> str:
        # In a chain of exceptions, the last can be a second fault, of the program's own.
        last = found[0].rpartition("Traceback (most recent call last):")[2]
        return "" if any(report.headline in last for report in reports) else found[0]

    text = _RANKS_TRACEBACK.sub(unless_echo, text)
    for report in reports:
        echo = rf"(?:(?:{_SPAWNS})?{_TRACEBACK}[\w.]+: |^){re.escape(report.text)}\n+"
        text = re.sub(echo, "", text, flags=re.MULTILINE)
    return _TORCHRUNS.sub("", text)


class Relay:
    def __init__(self, found: NewReports) -> None:
        self.found = found
        self.log: Path | None = None
        """Has in full any output that was shortened."""
        self._held = b""
        self._held_since = self._last_read = 0.0
        self._at_line_start = True
        if sys.stderr.isatty():  # Progress bars and colours ask whether they have a terminal.
            self._outlet, self.inlet = os.openpty()
            tty.setraw(self.inlet)
            size = fcntl.ioctl(sys.stderr, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self.inlet, termios.TIOCSWINSZ, size)
        else:
            self._outlet, self.inlet = os.pipe()

    def pump(self, wait_s: float) -> bool:
        """Return whether there was output. `inlet` stays open here, so there is no end of file."""
        ready = select.select([self._outlet], [], [], wait_s)[0]
        data = os.read(self._outlet, 1 << 16) if ready else b""
        self.found.look()
        self.found.overhear(data)
        now = time.monotonic()
        if data and self.found.errors:
            self._held_since = self._held_since if self._held else now
            self._held += data
            self._last_read = now
        elif data:
            self._write(data)
        overdue = now - self._held_since > _LONGEST_HOLD_S or len(self._held) > _MOST_HELD
        if overdue or now - self._last_read > _QUIET_S:
            self._release()
        return bool(data)

    def flush(self) -> None:
        """Leave the screen at the start of a line, with nothing held back."""
        deadline = time.monotonic() + _LONGEST_HOLD_S
        while self.pump(0.01) and time.monotonic() < deadline:
            pass
        self._release()
        if not self._at_line_start:
            self._write(b"\n")

    def _release(self) -> None:
        held, self._held = self._held, b""
        if not held:
            return
        text = without_echoes(held.decode(errors="surrogateescape"), self.found.errors)
        kept = text.encode(errors="surrogateescape")
        if kept != held:
            log = self.found.folder / f"stderr-{self.found.errors[0].id}.log"
            try:
                with log.open("ab") as file:
                    file.write(held)
                self.log = log
            except OSError:  # Better said twice than lost.
                kept = held
        self._write(kept)

    def _write(self, data: bytes) -> None:
        if data:
            self._at_line_start = data.endswith(b"\n")
            with contextlib.suppress(OSError):  # The job still has to be seen to its end.
                sys.stderr.buffer.write(data)
                sys.stderr.buffer.flush()
