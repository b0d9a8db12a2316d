"""Works out from a job's traces who was waiting for whom when they were saved."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from checked_nccl._reports.saved import Group, Report, Saved, Stack, Trace, Wait, own_frame
from checked_nccl._reports.wording import duration, rank_list


class Line(NamedTuple):
    """Ranks that were in the same state."""

    ranks: list[int]
    state: str
    call: str = ""
    stack: Stack = ()


@dataclass
class Standstill:
    title: str
    lines: list[Line]
    """The ranks that held the others up come first: a reader with little room can drop the rest."""

    def shown(self, most: int | None) -> tuple[list[Line], set[int]]:
        """The first lines, and the ranks of the others."""
        lines = self.lines[:most]
        return lines, {rank for line in self.lines[len(lines) :] for rank in line.ranks}


class _Awaited(NamedTuple):
    late: tuple[int, ...] = ()
    unknown: tuple[int, ...] = ()


def _group(trace: Trace, id: str) -> Group | None:
    return next((group for group in trace.groups if group.id == id), None)


def _missing(traces: dict[int, Trace], group: Group, seq: int, since_ns: float) -> _Awaited:
    """The members that had not made a collective, for which a rank has waited `since_ns`."""
    late, unknown = [], []
    for rank in group.ranks:
        trace = traces.get(rank)
        theirs = _group(trace, group.id) if trace else None
        if theirs and theirs.next_seq is not None and theirs.next_seq > seq:
            continue
        if trace is None or (trace.midway and trace.saved_ns < since_ns):
            unknown.append(rank)
        else:
            late.append(rank)
    return _Awaited(tuple(late), tuple(unknown))


def _waits(traces: dict[int, Trace]) -> Iterator[tuple[int, Wait, Group, _Awaited]]:
    missing: dict[tuple[str, int], _Awaited] = {}
    for rank, trace in sorted(traces.items()):
        groups = {group.id: group for group in trace.groups}
        for wait in trace.waits:
            group = groups[wait.group]
            if wait.matched:
                awaited = _Awaited()
            elif wait.seq is None:
                awaited = _Awaited(() if wait.peer is None else (wait.peer,))
            else:
                if (group.id, wait.seq) not in missing:
                    since_ns = trace.saved_ns - wait.waited_s * 1e9
                    missing[group.id, wait.seq] = _missing(traces, group, wait.seq, since_ns)
                awaited = missing[group.id, wait.seq]
            if awaited.late or not group.failed:  # Otherwise the group's report says it all.
                yield rank, wait, group, awaited


def _state(waits: list[Wait], awaited: _Awaited) -> str:
    wait, times = waits[0], [each.waited_s for each in waits]
    time = " to ".join(dict.fromkeys(map(duration, (min(times), max(times)))))
    waited = f"waited {time}{' on the GPU' * wait.on_gpu}"
    if awaited.late:
        maybe = f", and perhaps for {rank_list(awaited.unknown)}" if awaited.unknown else ""
        return f"{waited} for {rank_list(awaited.late)}{maybe}"
    if awaited.unknown:
        return f"{waited}; whether {rank_list(awaited.unknown)} had come is not known"
    if wait.seq is None:
        return (
            f"{waited} in a call that had its match" if wait.matched else f"{waited} for any rank"
        )
    return f"{waited} in a call that every rank {'had made' if wait.matched else 'made in the end'}"


def _places(traces: list[Trace], state: str) -> list[Line]:
    alike = defaultdict(list)
    for trace in traces:
        alike[trace.reason == "exit", own_frame(trace.at)].append(trace)
    return [
        Line([t.rank for t in same], "had exited" if exited else state, stack=same[0].at)
        for (exited, _), same in alike.items()
    ]


def _moment(traces: list[Trace]) -> str:
    if signals := sorted({trace.signal for trace in traces if trace.signal}):
        return f"at {' and '.join(signals)}"
    if any(trace.reason == "stall" for trace in traces):
        return "at the stall, which was not the job's end"
    return "when the traces were saved"


def _of_job(traces: dict[int, Trace], job: str) -> Standstill | None:
    alike: dict[Hashable, list[tuple[int, Wait]]] = defaultdict(list)
    described: dict[Hashable, tuple[str, _Awaited]] = {}
    for rank, wait, group, awaited in _waits(traces):
        which = "a message in" if wait.seq is None else f"call {wait.seq} of"
        call = f'{wait.call}, {which} group "{group.name}"'
        key = (call, awaited, own_frame(wait.stack), wait.on_gpu, wait.matched)
        alike[key].append((rank, wait))
        described[key] = call, awaited
    ordered = [trace for _, trace in sorted(traces.items())]
    interrupted = [trace for trace in ordered if trace.reason in ("stall", "signal")]
    if not alike and not interrupted:
        return None

    waiters = []
    for same, waits in alike.items():
        call, awaited = described[same]
        state = _state([wait for _, wait in waits], awaited)
        waiters.append(Line(sorted({rank for rank, _ in waits}), state, call, waits[0][1].stack))
    waiting = {rank for line in waiters for rank in line.ranks}
    late = {rank for _, awaited in described.values() for rank in awaited.late} - waiting
    unknown = {rank for _, awaited in described.values() for rank in awaited.unknown} - waiting
    unknown |= late - traces.keys()
    late -= unknown
    involved = waiting | late | unknown
    lines = _places([trace for trace in ordered if trace.rank in late], "had not come")
    lines += [Line(sorted(unknown), "unknown: no trace of that moment")] if unknown else []
    lines += sorted(waiters, key=lambda line: -len(line.ranks))
    lines += _places([t for t in interrupted if t.rank not in involved], "was not waiting")
    subject = "who waited for whom" if waiters else "where ranks were"
    verdict = f": held up by {rank_list(late)}" if late else ""
    return Standstill(f"{subject}{job} {_moment(ordered)}{verdict}", lines)


def standstills(saved: Saved) -> list[Standstill]:
    several = len(saved.jobs) > 1
    made = (_of_job(traces, f" in job {job}" * several) for job, traces in saved.jobs.items())
    return list(filter(None, made))


def _went_ahead(notice: Report, saved: Saved) -> bool:
    """Whether the traces show that the call of a stall notice got its other ranks."""
    callers = {rank for row in notice.calls for rank in row.ranks}
    signs: dict[str, list[bool]] = defaultdict(list)
    for trace in saved.jobs.get(notice.job, {}).values():
        for group in trace.groups if trace.rank in callers else ():
            if group.name != notice.group:
                continue
            if any((wait.group, wait.seq) == (group.id, notice.seq) for wait in trace.waits):
                signs[group.id].append(False)
            elif notice.seq is None:
                if messages := [call for call in group.calls if call.seq is None]:
                    signs[group.id].append(all(call.passed for call in messages))
            elif later := [c for c in group.calls if c.seq is not None and c.seq >= notice.seq]:
                signs[group.id].append(any(call.vote in ("agreed", "apart") for call in later))
    # One rank that saw a collective pass speaks for all. Several groups can have the name.
    enough = all if notice.seq is None else any
    return bool(signs) and all(map(enough, signs.values()))


def notice_text(notice: Report, saved: Saved) -> str:
    later = "\n  The traces show that the call went ahead after all." * _went_ahead(notice, saved)
    return notice.text.rstrip("\n") + later
