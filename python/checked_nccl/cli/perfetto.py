"""Writes traces in the Trace Event format, which Perfetto and chrome://tracing open."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from checked_nccl._reports.saved import Call, Saved, Trace
from checked_nccl._reports.wording import printable

_Event = dict[str, Any]


def _name(kind: str, name: str, **where: int) -> _Event:
    return {"ph": "M", "name": f"{kind}_name", "args": {"name": printable(name)}, **where}


def _arguments(call: Call) -> dict[str, Any]:
    stack = " < ".join(f"{frame.file}:{frame.line} in {frame.function}" for frame in call.stack)
    texts = {"call": call.call, "label": call.label, "purpose": call.purpose, "stack": stack}
    numbers = {"seq": call.seq, "peer": call.peer, "bytes": call.bytes}
    return (
        {key: printable(text) for key, text in texts.items() if text}
        | {key: number for key, number in numbers.items() if number is not None}
        | {"vote": printable(call.vote)}
    )


def _events(trace: Trace, pid: int, tids: Iterator[int], origin_ns: int) -> Iterator[_Event]:
    def span(name: str, start: int, end: int, tid: int) -> _Event:
        times = {"ts": (start - origin_ns) / 1000, "dur": (end - start) / 1000}
        return {"ph": "X", "name": printable(name), "pid": pid, "tid": tid, **times}

    for group in trace.groups:
        # Asynchronous calls overlap, which the spans of one track may not.
        busy_until: dict[int, int] = {}
        for call in sorted(group.calls, key=lambda call: call.made_ns or 0):
            start = call.made_ns or origin_ns
            waiting = call.agreed_ns is None
            end = max(start, call.ended_ns or call.agreed_ns or trace.saved_ns)
            tid = next((tid for tid, until in busy_until.items() if until <= start), None)
            if tid is None:
                tid = next(tids)
                yield _name("thread", f"{group.name} ({group.device})", pid=pid, tid=tid)
            busy_until[tid] = end
            name = call.op if call.passed else f"{call.op} ({call.vote})"
            yield span(name, start, end, tid) | {"args": _arguments(call)}
            waited = end if waiting else min(call.agreed_ns or end, end)
            if waited > start:
                yield span("waiting for the other ranks", start, waited, tid)


def render(saved: Saved) -> str:
    traces = saved.traces
    starts = (call.made_ns for t in traces for group in t.groups for call in group.calls)
    origin_ns = min(filter(None, starts), default=0)
    headlines = {report.id: report.headline for report in saved.reports}
    # Perfetto takes a tid that is a pid for its main thread.
    tids = itertools.count(len(traces) + 1)
    events: list[_Event] = []
    for pid, trace in enumerate(traces, 1):
        job = f", job {trace.job}" if len(saved.jobs) > 1 else ""
        events.append(_name("process", f"rank {trace.rank} ({trace.host}{job})", pid=pid))
        events += _events(trace, pid, tids, origin_ns)
        when = {"ts": (trace.saved_ns - origin_ns) / 1000, "pid": pid, "tid": pid}
        found = [printable(headlines.get(id, id)) for id in trace.reports]
        events.append(
            {"ph": "i", "s": "p", "name": "trace saved", "args": {"reports": found}, **when}
        )
    return json.dumps({"traceEvents": events, "otherData": {"origin_unix_ns": str(origin_ns)}})
