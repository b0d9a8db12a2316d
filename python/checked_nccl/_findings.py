"""Passes notices and reports to the program's logging and callbacks. Workers call these."""

import contextlib
import json
import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from checked_nccl._stacks import REPORT_MARK

_logger = logging.getLogger("checked_nccl")


def _handlers() -> Iterator[logging.Handler]:
    logger: logging.Logger | None = _logger
    while logger:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


def _prints(handler: logging.Handler) -> bool:
    """Rich's handler has a console in place of a stream."""
    terminal = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    return getattr(handler, "stream", handler) in terminal or hasattr(handler, "console")


def _log(text: str, is_error: bool, *, printing: bool) -> bool:
    """Whether one of the handlers that print, or of the others, has taken it."""
    level = logging.ERROR if is_error else logging.WARNING
    chosen = [each for each in _handlers() if _prints(each) == printing and level >= each.level]
    if not chosen or not _logger.isEnabledFor(level):
        return False
    record = _logger.makeRecord(_logger.name, level, __file__, 0, text, (), None)
    takers = [each for each in chosen if _logger.filter(record) and each.handle(record)]
    return bool(takers)


def keep(text: str, is_error: bool) -> bool:
    return _log(text, is_error, printing=False)


def show(text: str, is_error: bool) -> bool:
    return _log(text, is_error, printing=True)


def warn(message: str) -> None:
    text = f"{REPORT_MARK}warning: {message}"
    with contextlib.suppress(Exception):  # There may be no stderr.
        keep(text, False)
        if not show(text, False):
            sys.stderr.write(f"{text}\n")
            sys.stderr.flush()


def call(callback: Callable[[dict[str, Any]], object], report: str, _is_error: bool) -> None:
    try:
        callback(json.loads(report))
    except BaseException:
        warn(f"an on_finding callback raised:\n{traceback.format_exc().rstrip()}")
