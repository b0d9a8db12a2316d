"""A thread that is blocked in C raises before it runs any more of the program, on every Python.

A lock stands in for the GPU. test/python/gpu has the whole way from a fault to the exception.
"""

import sys
import threading
import time

import pytest

import checked_nccl
from checked_nccl._torch.base import native

pytestmark = pytest.mark.interpreter


def statement(value, ran):
    ran.append(value.item())


def returned(value, ran):
    try:
        return value.item()
    except checked_nccl.CollectiveError:
        ran.append("caught")


def last_condition(value, ran):
    try:
        if not value:
            pass
    except checked_nccl.CollectiveError:
        ran.append("caught")


def condition(value, ran):
    if value:
        ran.append("body")


def loop(value, ran):
    while value:
        ran.append("body")
        break


def leaves_its_block(value, ran):
    with pytest.raises(checked_nccl.CollectiveError):
        if not value:
            ran.append("body")
    ran.append("caught")


@pytest.mark.parametrize("warm", [0, 3000], ids=["cold", "specialized"])
@pytest.mark.parametrize("traced", [False, True], ids=["untraced", "traced"])
@pytest.mark.parametrize(
    "read", [statement, returned, last_condition, condition, loop, leaves_its_block]
)
def test_an_armed_thread_raises_at_the_blocked_instruction(read, traced, warm):
    assert native.is_usable()
    from checked_nccl import _C

    gpu = threading.RLock()
    value = type("Value", (), {"item": gpu.acquire, "__bool__": gpu.acquire})()
    ready, go, ran, lines = threading.Event(), threading.Event(), [], []

    def trace(frame, event, _):
        lines.append(frame.f_code.co_name)
        return trace

    def after():
        ran.append(sys.gettrace() is (trace if traced else None))

    def program():
        sys.settrace(trace if traced else None)
        for _ in range(warm * (read is not leaves_its_block)):
            read(value, [])
            gpu.release()
        ready.set()
        go.wait(20)
        try:
            read(value, ran)
        except checked_nccl.CollectiveError as error:
            ran.append("caught" if str(error) == "the report" else error)
        after()

    thread = threading.Thread(target=program, daemon=True)
    thread.start()
    assert ready.wait(20)
    with gpu:
        go.set()
        limit, places = time.monotonic() + 20, []
        while len(set(places[-5:])) != 1 or len(places) < 5 or places[-1][0] is not read.__code__:
            assert time.monotonic() < limit
            time.sleep(0.002)
            frame = sys._current_frames()[thread.ident]
            places.append((frame.f_code, frame.f_lasti))
        _C.arm(thread.native_id, "the report")
    thread.join(20)
    assert ran == ["caught", True]
    assert ("after" in lines) == traced
