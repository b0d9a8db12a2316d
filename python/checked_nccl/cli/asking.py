"""Asks one rank of a job for the status of all, and turns to another if it does not answer."""

import os
import queue
import socket
import struct
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from checked_nccl._reports import records
from checked_nccl._reports.records import LARGEST_DOCUMENT, BadDocumentError
from checked_nccl._reports.stragglers import RankWaiting
from checked_nccl._reports.wording import rank_list
from checked_nccl.cli.discovery import Listener

_FIRST_TURN_S = 0.35
"""A rank that is alive can take 1.2 s, so the second is asked while the first may still answer."""
_LATER_TURN_S = 1.3
_PATIENCE_S = 5
_CLONE_NEWNET = 0x40000000
_CREDENTIALS = struct.Struct("iII")
_TOO_LATE = f"gave no answer in {_PATIENCE_S} s"


@dataclass
class Status:
    """The keys of a rank's answer that the command reads."""

    summary: str
    text: str
    waiting: tuple[RankWaiting, ...] = ()


class Answer(NamedTuple):
    status: Status
    document: dict[str, Any]


class NoAnswerError(Exception):
    """The message says why."""


def _enter_namespace_of(pid: int) -> None:
    """This moves the calling thread alone."""
    import ctypes

    with open(f"/proc/{pid}/ns/net", "rb") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise NoAnswerError(
                "in another network namespace, which this user cannot enter "
                f"({os.strerror(ctypes.get_errno())}): run this command inside the container"
            )


def _receive(listener: Listener) -> bytes:
    if listener.foreign:
        _enter_namespace_of(listener.pid)
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as server:
        server.settimeout(_PATIENCE_S)
        server.connect(listener.address)
        credentials = server.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if (uid := _CREDENTIALS.unpack(credentials)[1]) != os.geteuid():
            raise NoAnswerError(f"the socket was made by another user, uid {uid}")
        with server.makefile("rb") as stream:
            return stream.read(LARGEST_DOCUMENT)


def _ask(listener: Listener) -> Answer | str:
    """The answer, or why there is none."""
    try:
        document = records.parse(_receive(listener))
        if "error" in document:
            return f"refused: {document['error']}"
        if not records.has_our_format(document):
            return "the answer is not a status of checked_nccl"
        return Answer(records.record(Status, document), document)
    except BadDocumentError as error:
        return f"the answer {error}"
    except NoAnswerError as error:
        return str(error)
    except TimeoutError:
        return _TOO_LATE
    except OSError as error:
        return f"cannot be reached: {error.strerror}"


def _excuses(reasons: dict[Listener, str]) -> str:
    alike = defaultdict(list)
    for listener, reason in reasons.items():
        alike[reason].append(listener)
    return "; ".join(
        f"{rank_list(each.rank for each in ranks)} "
        f"(pid {ranks[0].pid}{', ...' * (len(ranks) > 1)}): {reason}"
        for reason, ranks in alike.items()
    )


def ask(ranks: list[Listener]) -> Answer:
    """Each rank is asked on a thread of its own, which is left behind if another answers first."""
    reasons = {each: "stopped, by a signal or a debugger" for each in ranks if each.stopped}
    unasked = sorted((each for each in ranks if not each.stopped), key=lambda each: each.foreign)
    results: queue.SimpleQueue[tuple[Listener, Answer | str]] = queue.SimpleQueue()
    deadline, turn_s, pending = time.monotonic() + _PATIENCE_S, _FIRST_TURN_S, 0

    def relay(listener: Listener) -> None:
        results.put((listener, _ask(listener)))

    while (unasked or pending) and (left_s := deadline - time.monotonic()) > 0:
        if unasked:
            listener, pending = unasked.pop(0), pending + 1
            reasons[listener] = _TOO_LATE
            threading.Thread(target=relay, args=(listener,), daemon=True).start()
        try:
            listener, result = results.get(timeout=min(turn_s, left_s) if unasked else left_s)
        except queue.Empty:
            turn_s = _LATER_TURN_S
            continue
        if isinstance(result, Answer):
            return result
        reasons[listener], pending = result, pending - 1
    raise NoAnswerError(_excuses(reasons))
