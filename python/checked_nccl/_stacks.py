"""Answers questions about Python's frames for the compiled module."""

import os
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

Frames = list[tuple[str, int, str]]
"""File, line and function, innermost first."""

REPORT_MARK = "checked_nccl: "
"""Begins the text of every report."""

_POOL_LOOPS = ("/concurrent/futures/thread.py:_worker", "/multiprocessing/pool.py:worker")


class Raised(NamedTuple):
    text: str
    """An exception's type and message."""
    frames: Frames
    handled: bool = False
    """The program is in a handler that will go on normally."""
    unrelated: bool = False
    """It did not come from one of the checker's reports."""


def frames_of(walked: Iterable[tuple[FrameType, int]]) -> Frames:
    return [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walked]


class Thread(NamedTuple):
    id: int
    main: bool
    daemon: bool
    frames: Frames
    between_tasks: bool = False
    """It is a pool's worker, and is running no task."""


def _between_tasks(frames: Frames) -> bool:
    return any(f"{file}:{name}".endswith(_POOL_LOOPS) for file, _, name in frames[:1])


def native_id(thread: threading.Thread) -> int:
    """After a fork, the main thread's own attribute can still be that of the parent's thread."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id or 0


def thread_name() -> str | None:
    """The calling thread's: "" for the main one, and None for one that Python did not start."""
    for thread in threading.enumerate():
        if thread.ident == threading.get_ident() and not isinstance(thread, threading._DummyThread):
            return "" if thread is threading.main_thread() else str(thread.name)
    return None


def threads() -> list[Thread]:
    """Every thread but the calling one."""
    stacks = {key: frames_of(traceback.walk_stack(f)) for key, f in sys._current_frames().items()}
    del stacks[threading.get_ident()]
    listed = []
    for thread in threading.enumerate():
        frames = stacks.pop(thread.ident or 0, [])
        # A thread that C started counts only while it runs Python, and is never an idle helper.
        foreign = isinstance(thread, threading._DummyThread)
        if frames or not foreign:
            main = thread is threading.main_thread()
            daemon = thread.daemon and not foreign
            listed.append(Thread(native_id(thread), main, daemon, frames, _between_tasks(frames)))
    return listed + [Thread(0, False, False, frames) for frames in stacks.values()]
