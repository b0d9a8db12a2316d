"""Follows a report folder while a job writes to it."""

import contextlib
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from checked_nccl._reports.saved import Report, Saved

SEVERITIES = ("error", "warning")
_UNWRITTEN = {
    "error": re.compile(rb"checked_nccl: warning: cannot write the report .*\. The error was: "),
    "warning": re.compile(rb"checked_nccl: warning: cannot write the report "),
}
_LONGEST_LINE = 8192


class NewReports(Saved):
    """What was in the folder before is left out."""

    def __init__(self, folder: Path, fail_on: str = "error") -> None:
        super().__init__()
        self.folder, self.fail_on = folder, fail_on
        self._seen = set(folder.glob("report*.json"))
        self._unwritten, self._heard = False, b""

    @contextlib.contextmanager
    def sealed(self) -> Iterator[None]:
        """Keep an empty file in the folder. A rank that cannot write an error clears its mode."""
        self.folder.mkdir(parents=True, exist_ok=True)
        descriptor, seal = tempfile.mkstemp(prefix=".seal-", dir=self.folder)
        try:
            yield
        finally:
            self._unwritten = self._unwritten or not stat.S_IMODE(os.fstat(descriptor).st_mode)
            os.close(descriptor)
            with contextlib.suppress(OSError):
                os.unlink(seal)

    def overhear(self, stderr: bytes) -> None:
        """A rank that cannot reach the folder at all can only say so."""
        self._heard = self._heard[-_LONGEST_LINE:] + stderr
        self._unwritten = self._unwritten or bool(_UNWRITTEN[self.fail_on].search(self._heard))

    @property
    def failing(self) -> list[Report]:
        """The errors, and then the warnings if those fail the job too."""
        warnings = [report for report in self.reports if report.warning]
        return self.errors + (warnings if self.fail_on == "warning" else [])

    @property
    def lost(self) -> str:
        """Empty unless there was a failing finding that no rank could write."""
        missing = self._unwritten and not self.failing
        return f"the job had a finding, but could not write it to {self.folder}" if missing else ""

    def look(self) -> None:
        fresh = set(self.folder.glob("report*.json")) - self._seen
        self._seen |= fresh
        self.load(fresh)
