"""Closes the job when the process ends, and finds the exception that it is ending with."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.util
import os
import pickle
import re
import sys
import threading
import traceback
from collections.abc import Callable

from checked_nccl import _C
from checked_nccl._stacks import Frames

Raised = tuple[str, Frames]

_LONGEST_MESSAGE = 400
_FRAME_LINE = re.compile(r'^  File "(.*)", line (\d+), in (.*)\n(?:    .*\n)*', re.MULTILINE)

observers: list[Callable[[Raised], None]] = []
"""Shown the exception in full, while the rank's groups are still open."""

_watched_process = 0


def _from_exception(error: BaseException | None) -> Raised | None:
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    if error is None or isinstance(error, GeneratorExit):
        return None
    try:
        message = str(error)
    except Exception:
        message = ""
    frames = [
        (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return type(error).__name__ + (f": {message}" if message else ""), frames[::-1]


def _from_spawn_file(path: str) -> Raised | None:
    """torch.multiprocessing.spawn swallows a child's exception, but leaves its traceback here."""
    try:
        with open(path, "rb") as file:
            text: str = pickle.load(file)
    except (OSError, EOFError, pickle.UnpicklingError):
        return None
    text = text.rpartition("Traceback (most recent call last):")[2]
    lines = list(_FRAME_LINE.finditer(text))
    frames = [(line[1], int(line[2]), line[3]) for line in reversed(lines)]
    return (text[lines[-1].end() :].strip(), frames) if lines else None


def _reported(raised: Raised | None) -> Raised | None:
    if raised is None:
        return None
    for observe in observers:
        observe(raised)
    text, frames = raised
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "...", frames


def current_exception() -> Raised | None:
    """The exception that a `finally` or `except` block is running for."""
    return _reported(_from_exception(sys.exc_info()[1]))


class _Exit:
    """The steps of this process's end, in the order that Python takes them."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.raised: Raised | None = None
        self.due = False
        # An interactive session or a test runner has outlived the exceptions that it recorded.
        self.stale = id(getattr(sys, "last_value", None))
        self.spawn_file = next(
            (
                frame.f_locals.get("error_file")
                for frame, _ in traceback.walk_stack(sys._getframe())
                if frame.f_code.co_filename.endswith("torch/multiprocessing/spawn.py")
            ),
            None,
        )

    def child_function_ended(self) -> None:
        self.raised = current_exception()

    def main_thread_ended(self) -> None:
        if os.getpid() != self.process:
            return
        uncaught = getattr(sys, "last_value", None)
        if not self.raised and id(uncaught) != self.stale and not hasattr(sys, "ps1"):
            self.raised = _reported(_from_exception(uncaught))
        if not self.raised and self.spawn_file:
            self.raised = _reported(_from_spawn_file(self.spawn_file))
        _C.announce(self.raised)
        # A forked child of multiprocessing goes from here to os._exit, past `atexit`.
        forked = multiprocessing.parent_process() is not None and not any(
            frame.f_code.co_name == "spawn_main" for frame, _ in traceback.walk_stack(None)
        )
        here = threading.current_thread()
        if forked and all(thread.daemon or thread is here for thread in threading.enumerate()):
            self.leave()

    def handlers_began(self) -> None:
        self.due = True

    def leave(self) -> None:
        try:
            if _C.leave(self.raised):
                _C.fail_exit_status()
        except KeyboardInterrupt:
            _C.leave(("KeyboardInterrupt", []))


class _AfterHandlers:
    """Leaves after every `atexit` handler, since those of the program may still make calls.

    `atexit` drops its handlers' arguments only when all have run, with Python still whole.
    """

    def __init__(self, steps: _Exit) -> None:
        self.steps = steps

    def __del__(self) -> None:
        if self.steps.due and os.getpid() == self.steps.process:
            self.steps.leave()
            _C.retire()


def watch_exit() -> None:
    global _watched_process
    if _watched_process == os.getpid():
        return
    _watched_process = os.getpid()
    steps = _Exit()
    atexit.register(lambda last: last.steps.handlers_began(), _AfterHandlers(steps))
    with contextlib.suppress(RuntimeError):  # The main thread has ended already.
        threading._register_atexit(steps.main_thread_ended)  # type: ignore[attr-defined]
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, steps.child_function_ended, exitpriority=0)
