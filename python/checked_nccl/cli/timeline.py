"""Lines up the ranks' calls, finds where they diverge, and folds ranks that did the same."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from checked_nccl._reports.saved import Call, Group, Report, Row, Saved, Stack, Trace, own_frame
from checked_nccl._reports.wording import rank_list

_STEPS_AFTER = 3
"""Asynchronous calls can follow the one that failed."""

NO_CALL, NOT_KEPT, NO_TRACE = "(no call)", "(not kept)", "(no trace)"


class Cell(NamedTuple):
    call: Call | None
    rank: int
    """The rank of its track that the call is taken from."""
    blank: str = ""
    """Why there is no call."""
    odd: bool = False
    """It stands out at a step where the ranks are not together."""
    parting: Stack = ()

    @property
    def texts(self) -> list[str]:
        """The call, then what it was for and where it was made, if those are known."""
        if self.call is None:
            return [self.blank]
        thread = self.call.thread and f'on thread "{self.call.thread}"'
        details = (self.call.purpose, thread, own_frame(self.call.stack))
        parts = [f"parts at {frame}" for frame in self.parting[:1]]
        return [self.call.call, *map(str, filter(None, details)), *parts]


class Step(NamedTuple):
    name: str
    trouble: str
    first: bool
    """The ranks diverge here."""

    @property
    def note(self) -> str:
        return "first divergence: " * self.first + self.trouble


@dataclass
class Track:
    ranks: list[int]
    cells: list[Cell]
    suspect: bool


@dataclass
class Timeline:
    title: str
    steps: list[Step]
    tracks: list[Track]
    """The largest first, then the suspects: a reader with little room can drop the rest."""
    left_out: int
    """Earlier steps that the files hold."""

    @property
    def troubled(self) -> bool:
        return any(step.first for step in self.steps)

    def shown(self, most: int | None) -> tuple[list[Track], list[int]]:
        """The first tracks, and the ranks of the others."""
        tracks = self.tracks[:most]
        return tracks, [rank for track in self.tracks[len(tracks) :] for rank in track.ranks]


@dataclass
class _Record:
    """What all ranks saved of one group."""

    title: str
    ranks: list[int]
    reports: list[Report]
    calls: dict[int, list[Call]] = field(default_factory=dict)
    failed: bool = False


def _fold(
    rows: dict[int, list[Cell]], keys: dict[int, Hashable], suspects: set[int]
) -> list[Track]:
    alike = defaultdict(list)
    for rank in sorted(rows):
        alike[keys[rank], rank in suspects].append(rank)
    tracks = []
    for (_, suspect), ranks in alike.items():
        columns = zip(*(rows[rank] for rank in ranks), strict=True)
        cells = [next((cell for cell in column if cell.call), column[0]) for column in columns]
        tracks.append(Track(ranks, cells, suspect))
    tracks.sort(key=lambda track: -len(track.ranks))
    return tracks[:1] + sorted(tracks[1:], key=lambda track: not track.suspect)


def _trouble(calls: list[Call], *, everyone: bool, failed: bool) -> str:
    """A vote is the whole group's, so one rank that saw it pass speaks for all."""
    votes = {call.vote for call in calls}
    if any(call.passed for call in calls) and "refused" not in votes:
        return "different lines" if "apart" in votes else ""
    if len({call.fingerprint for call in calls}) > 1:
        return "the calls differ"
    if not failed and "refused" not in votes:
        return ""  # The ranks saved their traces at different moments.
    if not everyone:
        return "not every rank made it"
    return "stopped at different lines" if len({c.site_key for c in calls}) > 1 else "stopped"


def _divergence(troubles: dict[int, str], reported: set[int]) -> tuple[int, int] | None:
    """Where the ranks parted for good, and the fault that this led to.

    Correct programs also meet from different lines. That counts only if it lasts up to a fault.
    """
    faults = [
        s for s, text in troubles.items() if s in reported or text not in ("", "different lines")
    ]
    if not faults:
        return None
    first = fault = min(faults)
    while troubles.get(first - 1):
        first -= 1
    return first, fault


def _partings(reports: list[Report]) -> dict[tuple[int | None, int], Stack]:
    """Where a rank's stack parts from the others' inside a library, by call and rank."""
    return {
        (seq, rank): row.parting
        for report in reports
        if report.kind != "deadlock"
        for seq, rows in _rows(report)
        for row in rows
        for rank in row.ranks
        if row.parting
    }


def _collectives(record: _Record, last: int) -> Timeline | None:
    by_rank = {
        rank: {call.seq: call for call in calls if call.seq is not None}
        for rank, calls in record.calls.items()
    }
    by_seq = defaultdict(list)
    for calls in by_rank.values():
        for seq, call in calls.items():
            by_seq[seq].append(call)
    if not by_seq:
        return None
    reported = {r.seq: r for r in record.reports if r.seq is not None and r.seq in by_seq}
    partings = _partings(record.reports)
    parted_in_library = {seq for seq, _ in partings}
    troubles = {
        seq: _trouble(calls, everyone=len(calls) >= len(record.ranks), failed=record.failed)
        or ("different lines" if seq in parted_in_library else "")
        or (reported[seq].kind if seq in reported else "")
        for seq, calls in by_seq.items()
    }
    # After a warning the job goes on, so an error that follows is the one to show.
    errors = {seq for seq, report in reported.items() if not report.warning}
    parted = _divergence(troubles, errors) or _divergence(troubles, set(reported))

    known, first_seq = sorted(by_seq), parted[0] if parted else None
    seqs = known[-last:]
    if parted:
        first, fault = map(known.index, parted)
        end = fault + 1 + _STEPS_AFTER
        near_fault = known[max(fault + 1 - last, 0) : end]
        seqs = sorted({*known[max(first - 1, 0) : first + 1], *near_fault})

    suspects = {rank for report in record.reports for rank in report.suspects}
    rows: dict[int, list[Cell]] = {rank: [] for rank in record.ranks}
    keys: dict[int, list[Hashable]] = {rank: [] for rank in record.ranks}
    newest = {rank: max(calls, default=-1) for rank, calls in by_rank.items()}
    for seq in seqs:
        # Calls that passed the vote are the same call, whatever a rank's own share of it.
        passed = any(call.passed for call in by_seq[seq])
        column: dict[int, Hashable] = {}
        for rank in record.ranks:
            if made := by_rank.get(rank, {}).get(seq):
                column[rank] = (made.site_key, passed or (made.fingerprint, made.call))
            elif rank not in by_rank:
                column[rank] = NO_TRACE
            else:
                column[rank] = NOT_KEPT if passed or seq < newest[rank] else NO_CALL
        counts = Counter(key for key in column.values() if key not in (NOT_KEPT, NO_TRACE))
        (usual, most), *others = counts.most_common(2) or [(NOT_KEPT, 0)]
        tie = bool(others) and others[0][1] == most
        blamed = set(reported[seq].suspects if seq in reported else ())
        for rank, key in column.items():
            odd = rank in blamed if blamed else key in counts and (tie or key != usual)
            blank = key if isinstance(key, str) else ""
            made = by_rank.get(rank, {}).get(seq)
            rows[rank].append(
                Cell(made, rank, blank, odd and bool(troubles[seq]), partings.get((seq, rank), ()))
            )
            keys[rank].append(usual if key == NOT_KEPT and passed else key)
    return Timeline(
        title=record.title,
        steps=[Step(f"call {seq}", troubles[seq], seq == first_seq) for seq in seqs],
        tracks=_fold(rows, {rank: tuple(key) for rank, key in keys.items()}, suspects),
        left_out=known.index(seqs[-1]) + 1 - len(seqs),
    )


def _messages(record: _Record, last: int) -> Timeline | None:
    """Sends and recvs have no common numbers, so each rank's are counted back from its last."""
    sent = {rank: [c for c in calls if c.seq is None] for rank, calls in record.calls.items()}
    longest = max(map(len, sent.values()), default=0)
    if not longest:
        return None
    width = min(longest, last)
    rows = {}
    for rank, calls in sent.items():
        cells = [
            Cell(call, rank, odd=call.vote == "refused" or (record.failed and call.vote == "open"))
            for call in calls[-width:]
        ]
        rows[rank] = [Cell(None, rank)] * (width - len(cells)) + cells
    keys: dict[int, Hashable] = {
        rank: tuple(cell.call and (cell.call.call, cell.call.site_key, cell.odd) for cell in cells)
        for rank, cells in rows.items()
    }
    stuck = {rank for rank, cells in rows.items() if any(cell.odd for cell in cells)}
    unmatched = [any(cell.odd for cell in column) for column in zip(*rows.values(), strict=True)]
    names = [f"{back} before" if back else "last" for back in reversed(range(width))]
    first = unmatched.index(True) if stuck else None
    steps = [Step(name, "unmatched" * unmatched[i], i == first) for i, name in enumerate(names)]
    title = f"sends and recvs of {record.title}"
    blameless = any(report.kind == "internal_error" for report in record.reports)
    return Timeline(title, steps, _fold(rows, keys, set() if blameless else stuck), longest - width)


def _is_about(report: Report, group: Group) -> bool:
    """The groups of one mesh dimension share their name. An internal error is about all groups."""
    if report.kind == "internal_error":
        return True
    callers = {rank for row in report.calls or report.absent for rank in row.ranks}
    return report.group == group.name and (not callers or not callers.isdisjoint(group.ranks))


def _rows(report: Report) -> list[tuple[int | None, Sequence[Row]]]:
    past = [(each.seq, each.calls) for each in report.history]
    return [*past, (report.seq, report.calls + report.absent)]


def _fill_in(record: _Record, report: Report) -> None:
    """A report holds a little history, also of ranks that have left no trace."""
    untraced = set(record.ranks) - set(record.calls)
    if not untraced or report.kind == "deadlock":  # Its rows are calls in different groups.
        return
    traced = {(rank, call.seq): call for rank, calls in record.calls.items() for call in calls}
    for seq, rows in _rows(report):
        vote = "apart" if len({row.stack for row in rows}) > 1 else "agreed"
        vote = "refused" if seq == report.seq and not report.warning else vote
        for row in (row for row in rows if row.call):
            keys = (str(row.stack), row.call)
            if twin := next(filter(None, (traced.get((rank, seq)) for rank in row.ranks)), None):
                keys = (twin.site_key, twin.fingerprint)
            call = Call(
                row.op, row.call, *keys, vote, seq, row.purpose, row.stack, thread=row.thread
            )
            for rank in untraced.intersection(row.ranks):
                record.calls.setdefault(rank, []).append(call)


def _from_traces(traces: dict[int, Trace], reports: list[Report], job: str) -> Iterable[_Record]:
    ids = {id for trace in traces.values() for id in trace.reports}
    own = [report for report in reports if report.id in ids]
    by_id: dict[str, dict[int, Group]] = defaultdict(dict)
    for rank in sorted(traces):
        for group in traces[rank].groups:
            by_id[group.id][rank] = group
    for groups in by_id.values():
        group = next(iter(groups.values()))
        ranks = sorted({*group.ranks, *groups})
        failed = any(each.failed for each in groups.values())
        record = _Record(
            title=f'group "{group.name}" ({group.device}, {rank_list(ranks)}){job}',
            ranks=ranks,
            reports=[r for r in own if (failed or r.warning) and _is_about(r, group)],
            calls={rank: list(each.calls) for rank, each in groups.items()},
            failed=failed,
        )
        for report in record.reports:
            _fill_in(record, report)
        yield record


def _from_report(report: Report) -> _Record:
    ranks = sorted({rank for _, rows in _rows(report) for row in rows for rank in row.ranks})
    title = f'group "{report.group}", from {report.path.name} alone'
    record = _Record(title, ranks, [report], failed=not report.warning)
    _fill_in(record, report)
    for rank in ranks:
        record.calls.setdefault(rank, [])
    return record


def timelines(saved: Saved, last: int) -> list[Timeline]:
    """About `last` steps of each group, the troubled ones first."""
    records: list[_Record] = []
    for job, traces in saved.jobs.items():
        records += _from_traces(traces, saved.reports, f" of job {job}" * (len(saved.jobs) > 1))
    traced = {id for trace in saved.traces for id in trace.reports}
    records += (_from_report(report) for report in saved.reports if report.id not in traced)
    records.sort(key=lambda record: not record.reports)  # Other groups show only the effects.
    made = [make(record, last) for record in records for make in (_collectives, _messages)]
    return sorted(filter(None, made), key=lambda timeline: not timeline.troubled)
