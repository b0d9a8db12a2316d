"""Closes the job when the process ends, and finds the exception that it is ending with."""

import atexit
import contextlib
import functools
import multiprocessing
import multiprocessing.popen_fork
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from checked_nccl import _C
from checked_nccl._handlers import is_handled
from checked_nccl._stacks import REPORT_MARK, Raised, frames_of

_LONGEST_MESSAGE = 400

explainers: list[Callable[[Raised], None]] = []
"""Shown the exception in full, while the rank's groups are still open."""

_watched_process = 0


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _comes_from_report(error: BaseException | None) -> bool:
    """This goes by the text, since a report that passes through a callback is a RuntimeError."""
    seen = set()
    while error is not None and id(error) not in seen:
        if REPORT_MARK in _message(error):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def _from_exception(error: BaseException | None) -> Raised | None:
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    if error is None or isinstance(error, GeneratorExit):
        return None
    frames = frames_of(traceback.walk_tb(error.__traceback__))
    message = _message(error)
    text = type(error).__name__ + (f": {message}" if message else "")
    return Raised(text, frames[::-1], unrelated=not _comes_from_report(error))


def _reported(raised: Raised | None) -> Raised | None:
    if raised is None:
        return None
    for explain in explainers:
        explain(raised)
    cut = len(raised.text) > _LONGEST_MESSAGE
    return raised._replace(text=raised.text[:_LONGEST_MESSAGE] + "..." * cut)


def current_exception() -> Raised | None:
    """The exception that a `finally` or `except` block is running for."""
    error = sys.exc_info()[1]
    raised = _reported(_from_exception(error))
    # After a report or Ctrl-C, the other ranks cannot be counted on to make the open calls.
    if raised and raised.unrelated and isinstance(error, Exception):
        return raised._replace(handled=is_handled(error))
    return raised


class _Exit:
    """The steps of this process's end, in the order that Python takes them."""

    def __init__(self, swallowed: Callable[[], Raised | None]) -> None:
        self.process, self.swallowed = os.getpid(), swallowed
        self.raised: Raised | None = None
        # An interactive session or a test runner has outlived the exceptions that it recorded.
        self.stale = id(getattr(sys, "last_value", None))

    def child_function_ended(self) -> None:
        self.raised = self.raised or _reported(_from_exception(sys.exc_info()[1]))

    def watch_child(self) -> None:
        """multiprocessing has no hook for its child's exception, or for the child's end."""
        print_exc, shutdown = traceback.print_exc, threading._shutdown  # type: ignore[attr-defined]

        @functools.wraps(print_exc)
        def print_and_note(*args: Any, **kwargs: Any) -> None:
            if os.getpid() == self.process and sys._getframe(1).f_code.co_name == "_bootstrap":
                self.child_function_ended()
            print_exc(*args, **kwargs)

        def join_and_leave() -> None:
            shutdown()
            if os.getpid() == self.process:
                self.leave()

        traceback.print_exc = print_and_note
        multiprocessing.util.Finalize(None, self.child_function_ended, exitpriority=0)
        # A forked child goes from joining its threads to os._exit, unless Python is new enough to
        # run its `atexit` handlers.
        main = sys._current_frames()[threading.main_thread().ident or 0]
        spawned = any(f.f_code.co_name == "spawn_main" for f, _ in traceback.walk_stack(main))
        if not spawned and "atexit" not in vars(multiprocessing.popen_fork):
            threading._shutdown = join_and_leave  # type: ignore[attr-defined]

    def main_thread_ended(self) -> None:
        if os.getpid() != self.process:
            return
        uncaught = getattr(sys, "last_value", None)
        if not self.raised and id(uncaught) != self.stale and not hasattr(sys, "ps1"):
            self.raised = _reported(_from_exception(uncaught))
        self.raised = self.raised or _reported(self.swallowed())
        _C.announce(self.raised)

    def leave(self) -> None:
        try:
            _C.leave(self.raised)
        except KeyboardInterrupt:
            _C.leave(Raised("KeyboardInterrupt", []))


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
        steps.watch_child()
