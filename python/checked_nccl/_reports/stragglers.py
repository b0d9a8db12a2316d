"""Finds the ranks that the others keep waiting for: in a group, those that wait least."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from statistics import median_high, median_low
from typing import NamedTuple

from checked_nccl._reports.saved import Trace, Waiting
from checked_nccl._reports.wording import duration, rank_list

_LEAST_S = 1.0
_LEAST_SHARE = 0.1
_LEAST_KNOWN = 0.75
"""Of a group's members."""
_OUTDATED = 0.8
"""Of the longest span. A trace that was saved midway and earlier says too little of the job."""
_MOST_LINES = 3


@dataclass
class GroupWaiting:
    """One rank's waiting in one group."""

    id: str
    name: str
    size: int
    waiting: Waiting
    gpu_waiting: Waiting | None = None
    peers: tuple[int, ...] = ()
    """The ranks that it regularly sends to or receives from."""


def _on_host(group: GroupWaiting) -> Waiting:
    return group.waiting


def _on_gpu(group: GroupWaiting) -> Waiting:
    return group.gpu_waiting or Waiting(group.waiting.span_s, 0)


_Clock = Callable[[GroupWaiting], Waiting]
_CLOCKS = (_on_host, _on_gpu)


@dataclass
class RankWaiting:
    rank: int
    groups: tuple[GroupWaiting, ...] = ()


@dataclass
class Straggler:
    ranks: list[int]
    group: str
    seconds: float
    """How much longer than these ranks the others waited."""
    span_s: float
    place: str | None
    op: str | None
    gpu: bool = False
    """Their GPUs were late, although their hosts were not."""

    @property
    def share(self) -> float:
        return self.seconds / self.span_s

    def __str__(self) -> str:
        time = f"{duration(self.seconds)} of {duration(self.span_s)} ({self.share:.0%})"
        site = f", most in {self.op} at {self.place}" if self.place else ""
        gpus = f"the GPU{'s' * (len(self.ranks) > 1)} of " if self.gpu else ""
        late = gpus + rank_list(self.ranks)
        return f'straggler: group "{self.group}" waited {time} for {late}{site}'


class _Bounds(NamedTuple):
    low: float
    high: float


def _within(span_s: float, waiting: Waiting) -> _Bounds:
    """How long a rank waited in a span that is not quite its own: as long, or as large a share."""
    scaled = min(waiting.share, 1) * span_s
    return _Bounds(*sorted((min(waiting.total_s, span_s), scaled)))


def _worst_site(late: list[Waiting], others: list[Waiting]) -> tuple[str | None, str | None]:
    excess: dict[tuple[str, str], float] = defaultdict(float)
    for side, sign in ((others, 1), (late, -1)):
        for site in (site for waiting in side for site in waiting.sites):
            excess[site.place, site.op] += sign * site.seconds / len(side)
    worst = max(excess, key=excess.__getitem__, default=None)
    return worst if worst and excess[worst] > 0 else (None, None)


def _among(
    members: dict[int, GroupWaiting], clock: _Clock, shares: dict[tuple[int, _Clock], float]
) -> Straggler | None:
    """`shares` has the part of its time that each rank waited in all groups together."""
    waiting = {rank: clock(member) for rank, member in sorted(members.items())}
    span_s = median_low(each.span_s for each in waiting.values())
    waited = {rank: _within(span_s, each) for rank, each in waiting.items()}
    usual = median_high(each.low for each in waited.values())
    least = min(each.high for each in waited.values())
    # Ranks that take turns at being late all wait, so that none stays below half of the usual.
    limit = min(least + (usual - least) / 4, usual / 2)
    late = {rank for rank, each in waited.items() if each.high <= limit}
    others = [rank for rank in waited if rank not in late]
    if not 0 < len(late) <= len(others):
        return None
    seconds = median_low(waited[rank].low for rank in others) - max(waited[r].high for r in late)
    if seconds < max(_LEAST_S, _LEAST_SHARE * span_s):
        return None

    def elsewhere(rank: int, by: _Clock) -> float:
        return (shares[rank, by] - by(members[rank]).share) * span_s

    # One that waits longer than the others in its other groups only passes a delay on.
    limits = {by: median_low(elsewhere(r, by) for r in others) + seconds / 2 for by in _CLOCKS}
    ranks = sorted(r for r in late if all(elsewhere(r, by) < limits[by] for by in _CLOCKS))
    if not ranks:
        return None
    place, op = _worst_site([waiting[rank] for rank in ranks], [waiting[rank] for rank in others])
    hosts = {rank: member.waiting.share * span_s for rank, member in members.items()}
    for_hosts = median_low(hosts[rank] for rank in others) - min(hosts[rank] for rank in ranks)
    # A host's wait for a message is not timed, so it cannot be ruled out.
    gpu = clock is _on_gpu and for_hosts < seconds / 2 and op not in ("send", "recv")
    return Straggler(ranks, members[ranks[0]].name, seconds, span_s, place, op, gpu)


def _likes(groups: dict[str, dict[int, GroupWaiting]]) -> Iterable[dict[int, GroupWaiting]]:
    """The members of each group that are at one place in a chain of messages, as in a pipeline."""
    before: dict[int, int] = {}
    for rank, member in (each for members in groups.values() for each in members.items()):
        before[rank] = max([before.get(rank, -1), *(p for p in member.peers if p < rank)])
    stage: dict[int, int] = {}
    for rank in sorted(before):
        stage[rank] = stage.get(before[rank], 0) + 1 if before[rank] >= 0 else 0
    for members in groups.values():
        stages: dict[int, dict[int, GroupWaiting]] = defaultdict(dict)
        for rank, member in members.items():
            stages[stage[rank]][rank] = member
        if len(members) >= next(iter(members.values())).size * _LEAST_KNOWN:
            yield from stages.values()


def find(ranks: Iterable[RankWaiting]) -> list[Straggler]:
    """The stragglers of one job, the worst first. A rank is named once, where it costs most."""
    groups: dict[str, dict[int, GroupWaiting]] = defaultdict(dict)
    shares: dict[tuple[int, _Clock], float] = defaultdict(float)
    for each in ranks:
        for group in each.groups:
            if group.waiting.span_s > 0:
                groups[group.id][each.rank] = group
                for clock in _CLOCKS:
                    shares[each.rank, clock] += clock(group).share
    found = filter(None, (_among(like, by, shares) for like in _likes(groups) for by in _CLOCKS))
    # The groups of one mesh dimension share their name, and a slow host has a rank in each.
    alike: dict[tuple[object, ...], Straggler] = {}
    named: set[int] = set()
    for one in sorted(found, key=lambda one: -one.share):
        if fresh := set(one.ranks) - named:
            named |= fresh
            key = (one.group, one.place, one.op, one.gpu)
            earlier = alike[key].ranks if key in alike else []
            alike[key] = replace(one, ranks=sorted(fresh.union(earlier)))
    return list(alike.values())


def in_traces(traces: Collection[Trace]) -> list[RankWaiting]:
    """Of the ranks of one job whose traces can be compared."""
    spans = [max((g.waiting.span_s for g in t.groups if g.waiting), default=0) for t in traces]
    shortest = _OUTDATED * max(spans, default=0)
    return [
        RankWaiting(
            trace.rank,
            tuple(
                GroupWaiting(g.id, g.name, len(g.ranks), g.waiting, g.gpu_waiting, g.peers)
                for g in trace.groups
                if g.waiting
            ),
        )
        for trace, span_s in zip(traces, spans, strict=True)
        if span_s > 0 and not (trace.midway and span_s < shortest)
    ]


def lines(found: list[Straggler]) -> list[str]:
    if len(found) <= _MOST_LINES:
        return list(map(str, found))
    rest = [rank for each in found[_MOST_LINES - 1 :] for rank in each.ranks]
    return [*map(str, found[: _MOST_LINES - 1]), f"straggler: also {rank_list(rest)}"]
