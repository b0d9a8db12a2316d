"""Prints the time from each kind of fault to its error, and from that error to leaving the group.

    python benchmarks/verdicts.py [--repeats N]

Three ranks meet at a barrier, one commits the fault, and rank 0 times its next call.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

import checked_nccl

RANKS = 3
TIMEOUT_S = 2
LIMIT_S = 30


def reduce(size: int = 4) -> None:
    dist.all_reduce(torch.ones(size))


def raises() -> None:
    raise ValueError("planted")


def one_rank(fault: Callable[[], object]) -> Callable[[int], object]:
    return lambda rank: fault() if rank == 1 else reduce()


FAULTS: dict[str, tuple[str, Callable[[int], object]]] = {
    "another shape": ("mismatch", one_rank(lambda: reduce(3))),
    "another line": ("callsite", one_rank(lambda: reduce(4))),
    "a view with gaps": ("invalid_call", lambda _: dist.all_reduce(torch.ones(4)[::2])),
    "destroys the group": ("skipped", one_rank(lambda: None)),
    "raises": ("rank_lost", one_rank(raises)),
    "is killed": ("rank_lost", one_rank(lambda: os.kill(os.getpid(), signal.SIGKILL))),
    "all receive first": ("deadlock", lambda rank: dist.recv(torch.ones(1), (rank + 1) % RANKS)),
    "sleeps (beyond the timeout)": ("timeout", one_rank(lambda: time.sleep(LIMIT_S))),
}


def rank_main(name: str, rank: int, hosts: int, store: str, results: Connection) -> None:
    kind, program = FAULTS[name]
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["CHECKED_NCCL_HOST_ID"] = str(rank * hosts // RANKS)
    os.environ["CHECKED_NCCL_CALLSITES"] = "error" if kind == "callsite" else "warn"
    timeout_s = TIMEOUT_S if kind == "timeout" else LIMIT_S
    dist.init_process_group("checked_nccl", store, timedelta(seconds=timeout_s), RANKS, rank)
    dist.barrier()
    start = time.monotonic() + (TIMEOUT_S if kind == "timeout" else 0)
    try:
        program(rank)
    except checked_nccl.CollectiveError as error:
        raised = time.monotonic()
        dist.destroy_process_group()
        if rank == 0:
            results.send((error.report["kind"], raised - start, time.monotonic() - raised))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def measure(name: str, hosts: int) -> tuple[float, float]:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        store = Path(folder, "store").as_uri()
        for rank in range(RANKS):
            process = context.Process(target=rank_main, args=(name, rank, hosts, store, writer))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        if not reader.poll(LIMIT_S):
            raise SystemExit(f"{name}: no verdict in {LIMIT_S} s")
        kind, verdict_s, leaving_s = reader.recv()
    if kind != FAULTS[name][0]:
        raise SystemExit(f"{name}: the verdict was {kind}")
    return verdict_s, leaving_s


def main() -> None:
    parser = argparse.ArgumentParser(description="Time each kind of verdict.")
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    print(
        f"torch {torch.__version__}, {os.cpu_count()} cores; median (worst) seconds of {repeats}\n"
    )
    print("| fault | report | one host | two hosts | then destroy |\n|---|---|---|---|---|")
    for name, (kind, _) in FAULTS.items():
        runs = [[measure(name, hosts) for _ in range(repeats)] for hosts in (1, 2)]
        columns = [[verdict for verdict, _ in run] for run in runs]
        columns.append([leaving for run in runs for _, leaving in run])
        cells = [f"{statistics.median(column):.2f} ({max(column):.2f})" for column in columns]
        print(f"| {name} | `{kind}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
