"""Answers questions about Python's frames for the compiled module."""

import os
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType

Frames = list[tuple[str, int, str]]
"""File, line and function, innermost first."""
Raised = tuple[str, Frames]
"""An exception's type and message, and where it was raised."""


def frames_of(walked: Iterable[tuple[FrameType, int]]) -> Frames:
    return [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walked]


def threads() -> list[tuple[int, bool, bool, Frames]]:
    """Every other thread's id, whether it is the main one, whether a daemon, and its frames."""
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
            # After a fork, `native_id` can still be that of the parent's thread.
            native_id = os.getpid() if main else thread.native_id or 0
            listed.append((native_id, main, daemon, frames))
    return listed + [(0, False, False, frames) for frames in stacks.values()]
