"""Starts a launcher, and keeps hold of every process that descends from it."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from checked_nccl.cli import process_table

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


class Family:
    """It reaps all children of this process, which must therefore have no others.

    torchrun gives each rank a session of its own, so no process group holds them all. Instead
    this process adopts orphans, which keeps every rank among its descendants.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str], stderr: int) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self.launcher = subprocess.Popen(
            command,
            env=env,
            stderr=stderr,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )

    def alive(self) -> bool:
        """This also sets the launcher's `returncode`, once it has ended."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.launcher.pid:
                    self.launcher.returncode = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def signal_all(self, number: int) -> int:
        """Return how many processes there were."""
        members = process_table.descendants(process_table.read(), os.getpid())
        for pid in members:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        return len(members)


def keyboard_reaches_children() -> bool:
    """Whether Ctrl-C goes to this process group, so that passing it on would deliver it twice."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
