"""Decides whether a test's ranks have failed, and says the cause once."""

from collections import defaultdict
from dataclasses import dataclass, field

from checked_nccl._reports.following import NewReports
from checked_nccl._reports.saved import Report
from checked_nccl._reports.wording import ending, rank_list
from checked_nccl.testing.expectation import Expectation
from checked_nccl.testing.task import Result

_MOST_TRACEBACKS = 3


@dataclass
class Rank:
    number: int
    pid: int
    result: Result = field(default_factory=Result)
    status: int | None = None
    stopped: bool = False
    """It was still running when the test was ended."""
    stack: str = ""

    @property
    def died(self) -> bool:
        ended = self.status is not None and not self.stopped
        return ended and (self.status != 0 or self.result.outcome == "running")

    @property
    def gave_up(self) -> bool:
        return self.died or self.result.outcome in ("failed", "skipped", "xfailed")

    def excused(self, ranks: "list[Rank]") -> bool:
        """Whether the test may have ended this rank on purpose."""
        return any(
            expectation.kind == "rank_lost"
            and self.number in (expectation.suspects or [self.number])
            for expectation in expectations(ranks)
        )


def expectations(ranks: list[Rank]) -> list[Expectation]:
    return list(dict.fromkeys(each for rank in ranks for each in rank.result.expectations))


def late(found: NewReports) -> set[int]:
    """The ranks that a timeout has blamed, which may never end."""
    return {rank for report in found.errors if report.kind == "timeout" for rank in report.suspects}


def _grouped(what: dict[int, tuple[str, str]]) -> list[str]:
    """From each rank's heading and details, one paragraph for all ranks that have the same."""
    alike = defaultdict(list)
    for rank, texts in what.items():
        alike[texts].append(rank)
    parts = [f"{rank_list(ranks)} {head}\n{body}".strip() for (head, body), ranks in alike.items()]
    if rest := [rank for ranks in list(alike.values())[_MOST_TRACEBACKS:] for rank in ranks]:
        parts[_MOST_TRACEBACKS:] = [f"{rank_list(rest)} too, in other ways"]
    return parts


def _stack(rank: Rank) -> str:
    """faulthandler's dump, without the threads' addresses and the plugin's frames."""
    lines = []
    for line in rank.stack.splitlines():
        if "checked_nccl/testing/rank.py" not in line and "<frozen runpy>" not in line:
            lines.append(line if line.startswith(" ") or not line else "a thread, innermost first:")
    return "\n".join(lines)


def _own_failures(ranks: list[Rank], reports: list[Report]) -> dict[int, tuple[str, str]]:
    """Those that are more than one of `reports`."""
    texts = {report.text for report in reports}
    failures = {}
    for rank in ranks:
        result = rank.result
        if result.outcome == "failed" and result.report not in texts:
            failures[rank.number] = (f"failed: {result.summary}\n", result.text)
        elif rank.status is not None and rank.died:
            failures[rank.number] = (f"{ending(rank.status)} before the test's end", "")
    return failures


def failure(ranks: list[Rank], found: NewReports, limit_s: float) -> str:
    """The first line names the cause, since pytest's summary shows no more."""
    wanted = expectations(ranks)
    expected = [r for r in found.reports if any(each.met_by(vars(r)) for each in wanted)]
    unexpected = [report for report in found.failing if report not in expected]
    lost = {rank for r in expected if r.kind == "rank_lost" for rank in r.suspects}

    own = _own_failures([rank for rank in ranks if rank.number not in lost], unexpected)
    skipping = {rank.number for rank in ranks if rank.result.outcome in ("skipped", "xfailed")}
    # That the others then miss a rank which has failed or skipped the test is no news.
    news = [
        report
        for report in unexpected
        if report.kind not in ("rank_lost", "skipped") or not (own or skipping)
    ]
    parts = _grouped(own) + [report.text for report in news] + found.problems
    parts += [found.lost] if found.lost else []
    if skipping and not parts:
        return ""

    unmet = [each for each in wanted if not any(each.met_by(vars(r)) for r in found.reports)]
    cut_short = bool(parts)
    for each in unmet if not own else ():
        got = "; ".join(f"{r.kind} with suspects {list(r.suspects)}" for r in found.reports)
        parts.insert(0, f"expected a finding: {each}; got {got or 'none'}")
    if hung := [rank for rank in ranks if rank.stopped and rank.number not in late(found)]:
        when = "had not finished" if cut_short else f"did not finish in {limit_s:g} s"
        stacks = _grouped({rank.number: (f"{when}:", _stack(rank)) for rank in hung})
        parts = parts + stacks if cut_short else stacks + parts
    return "\n\n".join(parts)
