"""Prints what CHECKED_NCCL=observe costs the host, and how long `checked-nccl status` takes.

python benchmarks/leaving_on.py [--quick]
"""

import argparse
import ctypes
import functools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch.distributed as dist
from harness import duration, on_ranks
from overhead import Plan
from policies import ON_CPU, Workload, race

RANKS = 8
LATE = RANKS - 1
HOLDUPS: dict[str, Callable[[], object]] = {
    "sleeps": signal.pause,
    "holds the GIL": ctypes.PyDLL(None).pause,
    "is stopped": lambda: signal.raise_signal(signal.SIGSTOP),
}
"""SIGCONT ends each."""


def observed_row(workload: Workload, plan: Plan) -> str:
    program = functools.partial(race, workload, plan, False)
    results = [on_ranks(program, 2, hosts, CHECKED_NCCL="observe") for hosts in (1, 2)]
    plain = duration(statistics.median(plain for plain, _, _ in results))
    return f"| {workload.title} | {plain} | {' | '.join(ratio for _, ratio, _ in results)} |"


def time_to_answer() -> float:
    command = [sys.executable, "-m", "checked_nccl", "status", "--json", f"--pid={os.getpid()}"]
    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, timeout=30, check=True)
    seconds = time.perf_counter() - start
    (job,) = json.loads(done.stdout)["jobs"]
    if job["held_up_by"] != [LATE]:
        raise SystemExit(f"the wrong answer:\n{job['text']}")
    return seconds


def times_to_answer(holdup: str, plan: Plan) -> list[float]:
    """Rank 0 asks, while it and the others wait for the last rank."""
    signal.signal(signal.SIGCONT, lambda *_: None)
    pids = [0] * RANKS
    dist.all_gather_object(pids, os.getpid())
    if dist.get_rank() == LATE:
        HOLDUPS[holdup]()
    work = dist.barrier(async_op=True)
    times = []
    if dist.get_rank() == 0:
        time.sleep(1)
        times = [time_to_answer() for _ in range(plan.rounds(9))]
        os.kill(pids[LATE], signal.SIGCONT)
    work.wait()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure observing, and asking for the status.")
    parser.add_argument("--quick", action="store_true", help="too few rounds to trust")
    plan = Plan(parser.parse_args().quick, "cpu")
    print(f"| a step | plain | `observe`, one host | `observe`, two hosts |\n{'|---' * 4}|")
    for workload in ON_CPU:
        print(observed_row(workload, plan), flush=True)
    print(f"\n| one of {RANKS} ranks on two hosts | seconds: median (worst) |\n|---|---|")
    for holdup in HOLDUPS:
        program = functools.partial(times_to_answer, holdup, plan)
        times = on_ranks(program, RANKS, 2, "checked_nccl")
        print(f"| {holdup} | {statistics.median(times):.2f} ({max(times):.2f}) |", flush=True)


if __name__ == "__main__":
    main()
