"""This host's processes, as /proc shows them."""

import contextlib
import os
from collections import defaultdict
from typing import NamedTuple


class Process(NamedTuple):
    parent: int
    uid: int
    state: bytes

    @property
    def stopped(self) -> bool:
        """By a signal or by a debugger."""
        return self.state in (b"T", b"t")

    @property
    def ended(self) -> bool:
        return self.state in (b"Z", b"X")


Table = dict[int, Process]


def read() -> Table:
    table = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            table[int(name)] = Process(int(parent), os.stat(f"/proc/{name}").st_uid, state)
    return table


def descendants(table: Table, ancestor: int) -> list[int]:
    children = defaultdict(list)
    for pid, process in table.items():
        children[process.parent].append(pid)
    members = children.pop(ancestor, [])
    for pid in members:
        members += children.pop(pid, [])
    return members
