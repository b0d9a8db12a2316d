"""Passes findings to the program's logging and callbacks. Workers call these."""

import contextlib
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from checked_nccl._stacks import REPORT_MARK

Callback = Callable[[dict[str, Any]], object]

callbacks: list[Callback] = []

_STREAMS, _OTHERS, _FILES, _ERROR = 1, 2, 4, 8
_logger = logging.getLogger("checked_nccl")


def _handlers() -> Iterator[tuple[int, logging.Handler]]:
    """Of the root logger only the files: nothing tells whether its others print, or where."""
    logger: logging.Logger | None = _logger
    while logger:
        for handler in logger.handlers:
            if isinstance(handler, logging.FileHandler):
                yield _FILES, handler
            elif logger is _logger:
                yield _STREAMS if isinstance(handler, logging.StreamHandler) else _OTHERS, handler
        logger = logger.parent if logger.propagate else None


def _takes(handler: logging.Handler, record: logging.LogRecord) -> bool:
    failed: list[logging.LogRecord] = []
    vars(handler)["handleError"] = failed.append  # `handle` hides that from its caller.
    try:
        return bool(handler.handle(record)) and not failed
    except Exception:
        return False
    finally:
        vars(handler).pop("handleError", None)


def log(text: str, flags: int) -> bool:
    """Whether any handler of the kinds in `flags` has taken it."""
    level = logging.ERROR if flags & _ERROR else logging.WARNING
    record = _logger.makeRecord(_logger.name, level, __file__, 0, text, (), None)
    if not _logger.isEnabledFor(level) or not _logger.filter(record):
        return False
    chosen = [each for kind, each in _handlers() if kind & flags and level >= each.level]
    return bool([each for each in chosen if _takes(each, record)])


def call(callback: Callback, report: str, _flags: int) -> str:
    """What it raised, if anything."""
    try:
        callback(json.loads(report))
    except BaseException as error:
        return f"{type(error).__name__}\n{traceback.format_exc()}"
    return ""


def warn_unchecked(why: str) -> None:
    """The one finding that cannot count on the compiled module."""
    text = f"{REPORT_MARK}warning: this job is not checked: {why}"
    report = {"format": 1, "kind": "unchecked", "severity": "warning", "code": "not_checked"}
    lists = "suspects suspect_hosts calls absent history processes notes helps"
    rest = {"blame": "program", "group": "", "text": text}
    document = json.dumps(report | dict.fromkeys(lists.split(), ()) | rest)
    with contextlib.suppress(Exception):  # There may be no stderr.
        if not log(text, _STREAMS | _OTHERS):
            print(text, file=sys.stderr, flush=True)
    log(text, _FILES)
    if folder := os.environ.get("CHECKED_NCCL_REPORT_DIR", "").strip():
        with contextlib.suppress(OSError):
            Path(folder).mkdir(parents=True, exist_ok=True)
            partial = Path(folder, f".partial-{os.urandom(8).hex()}")
            partial.write_text(document)
            partial.rename(partial.with_name(f"report-{partial.name[-16:]}.json"))
    for callback in callbacks:
        call(callback, document, 0)
