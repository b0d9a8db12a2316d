"""What `run` and `explain` say of jobs besides their reports."""

from collections import Counter

from checked_nccl._reports import stragglers
from checked_nccl._reports.saved import Saved
from checked_nccl._reports.wording import counted


def straggler_lines(saved: Saved) -> list[str]:
    return [
        line + f" (job {job})" * (len(saved.jobs) > 1)
        for job, traces in saved.jobs.items()
        for line in stragglers.lines(stragglers.find(stragglers.in_traces(traces.values())))
    ]


def suppression_lines(saved: Saved) -> list[str]:
    counts: Counter[tuple[int, str, str]] = Counter()
    for each in (each for trace in saved.traces for each in trace.suppressed):
        counts[each.line, each.rule, each.unit] += each.count
    return [
        f"suppressed by {rule} (line {line}): {counted(count, unit)}, summed over the ranks"
        for (line, rule, unit), count in sorted(counts.items())
        if count
    ]
