"""Closes the job when the process ends, and finds the exception that it is ending with."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable

from checked_nccl import _C
from checked_nccl._stacks import Raised, frames_of

_LONGEST_MESSAGE = 400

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
    frames = frames_of(traceback.walk_tb(error.__traceback__))
    return type(error).__name__ + (f": {message}" if message else ""), frames[::-1]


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

    def __init__(self, swallowed: Callable[[], Raised | None]) -> None:
        self.process, self.swallowed = os.getpid(), swallowed
        self.raised: Raised | None = None
        # An interactive session or a test runner has outlived the exceptions that it recorded.
        self.stale = id(getattr(sys, "last_value", None))

    def child_function_ended(self) -> None:
        self.raised = current_exception()

    def main_thread_ended(self) -> None:
        if os.getpid() != self.process:
            return
        uncaught = getattr(sys, "last_value", None)
        if not self.raised and id(uncaught) != self.stale and not hasattr(sys, "ps1"):
            self.raised = _reported(_from_exception(uncaught))
        self.raised = self.raised or _reported(self.swallowed())
        _C.announce(self.raised)
        # A forked child of multiprocessing goes from here to os._exit, past `atexit`.
        forked = multiprocessing.parent_process() is not None and not any(
            frame.f_code.co_name == "spawn_main" for frame, _ in traceback.walk_stack(None)
        )
        here = threading.current_thread()
        if forked and all(thread.daemon or thread is here for thread in threading.enumerate()):
            self.leave()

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
        self.steps, self.due = steps, False

    def __del__(self) -> None:
        if self.due and os.getpid() == self.steps.process:
            self.steps.leave()
            _C.retire()


def watch_exit(swallowed: Callable[[], Raised | None]) -> None:
    """`swallowed` finds an exception that ended the program, but that its launcher caught."""
    global _watched_process
    if _watched_process == os.getpid():
        return
    _watched_process = os.getpid()
    steps = _Exit(swallowed)
    atexit.register(setattr, _AfterHandlers(steps), "due", True)
    with contextlib.suppress(RuntimeError):  # The main thread has ended already.
        threading._register_atexit(steps.main_thread_ended)  # type: ignore[attr-defined]
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, steps.child_function_ended, exitpriority=0)
