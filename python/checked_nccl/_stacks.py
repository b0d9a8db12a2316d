"""Answers questions about Python's frames for the compiled module."""

import os
import sys
import threading
import traceback
from types import FrameType

Frames = list[tuple[str, int, str]]
"""File, line and function, innermost first."""


def frames_of(frame: FrameType | None) -> Frames:
    walked = traceback.walk_stack(frame) if frame else ()
    return [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walked]


def threads() -> list[tuple[int, bool, bool, Frames]]:
    """Every other thread's id, whether it is the main one, whether a daemon, and its frames."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    listed = []
    for thread in threading.enumerate():
        frame = frames.pop(thread.ident or 0, None)
        # A thread that C started counts only while it runs Python, and is never an idle helper.
        foreign = isinstance(thread, threading._DummyThread)
        if frame is not None or not foreign:
            main = thread is threading.main_thread()
            daemon = thread.daemon and not foreign
            # After a fork, `native_id` can still be that of the parent's thread.
            native_id = os.getpid() if main else thread.native_id or 0
            listed.append((native_id, main, daemon, frames_of(frame)))
    return listed + [(0, False, False, frames_of(frame)) for frame in frames.values()]


def fsdp_purpose() -> str:
    """Name the FSDP2 module that the calling thread is communicating for."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename.endswith("_fsdp_param_group.py"):
            group = frame.f_locals.get("self")
            if hasattr(group, "_module_fqn"):
                name = getattr(group, "_module_fqn", None) or "(root)"
                kinds = ", ".join(type(module).__name__ for module in getattr(group, "modules", ()))
                return f"FSDP module {name} ({kinds})"
    return ""
