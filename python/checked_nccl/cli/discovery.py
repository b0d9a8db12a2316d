"""Finds the sockets on which the user's ranks answer `status`. It only reads /proc."""

import contextlib
import os
import pwd
import re
from collections import defaultdict
from typing import NamedTuple

from checked_nccl.cli import process_table
from checked_nccl.cli.process_table import Table
from checked_nccl.cli.text import UsageError

FORMING = "0"
"""In place of the job, on a rank that still waits for its job to form."""

# The columns are Num, RefCount, Protocol, Flags (listening), Type (stream), St, Inode and Path.
_LISTENER = re.compile(
    rb"^\S+ \S+ \S+ 00010000 0001 \S+ +(\d+) @(checked_nccl/status/\d+/([0-9a-f]+)/(\d+)/\S+)$",
    re.MULTILINE,
)


class NoProcessError(UsageError):
    pass


class Listener(NamedTuple):
    job: str
    rank: int
    address: bytes
    pid: int
    stopped: bool
    foreign: bool
    """It is in another network namespace."""


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:  # The process has ended, or has closed the file.
        return ""


def _in_namespace_of(pid: int) -> dict[str, tuple[str, int, bytes]]:
    """Each socket's job, rank and address, by the name that /proc/PID/fd gives it."""
    with open(f"/proc/{pid}/net/unix", "rb") as file:
        return {
            f"socket:[{int(inode)}]": (job.decode(), int(rank), b"\0" + name)
            for inode, name, job, rank in _LISTENER.findall(file.read())
        }


def _listeners(table: Table) -> list[Listener]:
    """Anyone can bind such a name, so a socket counts only if a process of the user's holds it."""
    here, found = _link("/proc/self/ns/net"), []
    unclaimed: dict[str, dict[str, tuple[str, int, bytes]]] = {}
    for pid, process in table.items():
        if process.uid != os.geteuid() or not (namespace := _link(f"/proc/{pid}/ns/net")):
            continue
        with contextlib.suppress(OSError):
            if namespace not in unclaimed:
                unclaimed[namespace] = _in_namespace_of(pid)
            sockets = unclaimed[namespace]
            for descriptor in os.listdir(f"/proc/{pid}/fd") if sockets else ():
                if held := sockets.pop(_link(f"/proc/{pid}/fd/{descriptor}"), None):
                    found.append(Listener(*held, pid, process.stopped, namespace != here))
    return found


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def _of_process(listeners: list[Listener], table: Table, pid: int) -> list[Listener]:
    """The process's own, or else those of its descendants."""
    if pid not in table or table[pid].ended:
        raise NoProcessError(f"there is no process {pid}")
    family = set(process_table.descendants(table, pid))
    found = [each for each in listeners if each.pid == pid]
    found = found or [each for each in listeners if each.pid in family]
    if not found and table[pid].uid != os.geteuid():
        owner = _user(table[pid].uid)
        raise UsageError(f"process {pid} belongs to {owner}, and a job answers only its own user")
    return found


def _job_key(listener: Listener) -> str | bytes:
    return listener.address if listener.job == FORMING else listener.job


def jobs(pid: int | None) -> list[list[Listener]]:
    """Each job's ranks on this host: of all the user's jobs, or of those that `pid` leads to."""
    table = process_table.read()
    listeners = _listeners(table)
    by_job = defaultdict(list)
    for listener in sorted(listeners):
        by_job[_job_key(listener)].append(listener)
    wanted = set(map(_job_key, listeners if pid is None else _of_process(listeners, table, pid)))
    return [ranks for key, ranks in by_job.items() if key in wanted]
