"""Finds the ranks that the others keep waiting for: in a group, those that wait least."""

from collections import defaultdict
from collections.abc import Collection, Iterable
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

    @property
    def share(self) -> float:
        return self.seconds / self.span_s

    def __str__(self) -> str:
        time = f"{duration(self.seconds)} of {duration(self.span_s)} ({self.share:.0%})"
        site = f", most in {self.op} at {self.place}" if self.place else ""
        return f'straggler: group "{self.group}" waited {time} for {rank_list(self.ranks)}{site}'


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


def _in_group(members: dict[int, GroupWaiting], shares: dict[int, float]) -> Straggler | None:
    """`shares` has the part of its time that each rank waited in all groups together."""
    group = next(iter(members.values()))
    if len(members) < max(group.size * _LEAST_KNOWN, 2):
        return None
    waiting = {rank: member.waiting for rank, member in sorted(members.items())}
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

    def passes_a_delay_on(rank: int) -> bool:
        return (shares[rank] - waiting[rank].share) * waiting[rank].span_s >= seconds / 2

    ranks = sorted(rank for rank in late if not passes_a_delay_on(rank))
    if not ranks:
        return None
    site = _worst_site([waiting[rank] for rank in ranks], [waiting[rank] for rank in others])
    return Straggler(ranks, group.name, seconds, span_s, *site)


def find(ranks: Iterable[RankWaiting]) -> list[Straggler]:
    """The stragglers of one job, the worst first. A rank is named once, where it costs most."""
    groups: dict[str, dict[int, GroupWaiting]] = defaultdict(dict)
    shares: dict[int, float] = defaultdict(float)
    for each in ranks:
        for group in each.groups:
            if group.waiting.span_s > 0:
                groups[group.id][each.rank] = group
                shares[each.rank] += group.waiting.share
    found = filter(None, (_in_group(members, shares) for members in groups.values()))
    # The groups of one mesh dimension share their name, and a slow host has a rank in each.
    alike: dict[tuple[str, str | None, str | None], Straggler] = {}
    named: set[int] = set()
    for one in sorted(found, key=lambda one: -one.share):
        if fresh := set(one.ranks) - named:
            named |= fresh
            key = (one.group, one.place, one.op)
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
                GroupWaiting(g.id, g.name, len(g.ranks), g.waiting)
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
