"""Prints what comparing replicas costs a DDP model of 100 million parameters.

python benchmarks/replicas.py [--steps 1000] [--device cuda]

Two jobs differ by more than this cost, so it is taken apart: what a sampled step takes beyond its
neighbours in the same job, and what any step takes beyond one with the check off.
"""

import argparse
import ctypes
import functools
import os
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness import Action, Race, duration, memory_kib, on_ranks
from overhead import Plan
from torch import nn
from torch.nn.parallel import DistributedDataParallel

LAYERS, WIDTH = 96, 1024


def is_sampled(step: int) -> bool:
    return step.bit_count() == 1 if step < 100 else step % 100 == 0


def training(
    plan: Plan, layers: int, width: int, group: Any = None
) -> tuple[Action, torch.optim.Optimizer]:
    """A step with a batch of 8 and plain SGD, which leaves the check little to hide behind."""
    torch.manual_seed(dist.get_rank())
    with torch.device(plan.device):
        stack = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        batch = torch.randn(8, width)
    model = DistributedDataParallel(
        nn.Sequential(*stack), process_group=group, gradient_as_bucket_view=True
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad(set_to_none=False)
        model(batch).square().mean().backward()
        optimizer.step()

    return step, optimizer


def sampled_steps(plan: Plan, steps: int) -> tuple[float, list[float]]:
    """The median step, and by how much each sampled step exceeds the four around it."""
    finish = plan.prepare()
    step, _ = training(plan, LAYERS, WIDTH)
    times = torch.zeros(steps + 3, dtype=torch.float64)
    for number in range(1, len(times)):
        dist.barrier()
        start = time.perf_counter()
        step()
        finish()
        times[number] = time.perf_counter() - start
    dist.all_reduce(times, dist.ReduceOp.MAX)
    # The first steps also build DDP's buckets.
    extras = [
        times[n].item() - statistics.median(times[[n - 2, n - 1, n + 1, n + 2]].tolist())
        for n in range(8, steps + 1)
        if is_sampled(n)
    ]
    return times[1:].median().item(), extras


def own_world(name: str) -> Any:
    """A group of all ranks that reads the settings anew."""
    c10d: Any = dist.distributed_c10d
    rank, size = dist.get_rank(), dist.get_world_size()
    group, _ = c10d._new_process_group_helper(
        size,
        rank,
        [],
        "checked_nccl",
        c10d._get_default_store(),
        name,
        timeout=dist.default_pg_timeout,
    )
    return group


def any_step(plan: Plan) -> float:
    """With a model so small that the check's bookkeeping shows. Its samples are counted too."""
    finish = plan.prepare()
    steps = {}
    for policy in ("off", "warn"):
        os.environ["CHECKED_NCCL_REPLICAS"] = policy
        steps[policy], _ = training(plan, 1, 1, own_world(policy))
    race = Race(steps, 100, 31, finish)
    pairs = zip(race.times["warn"], race.times["off"], strict=True)
    return statistics.median(on - off for on, off in pairs)


def memory(plan: Plan) -> int:
    """The growth of the peak, in KiB, over steps that have no gradients and so only sample."""
    finish = plan.prepare()
    small, _ = training(plan, 1, WIDTH)
    small()  # This maps the code that a sample runs.
    _step, optimizer = training(plan, LAYERS, WIDTH)
    on_gpu = plan.device == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_kib("VmHWM") + (torch.cuda.memory_allocated() >> 10 if on_gpu else 0)
    for _ in range(1000):
        optimizer.step()
    finish()
    return memory_kib("VmHWM") + (torch.cuda.max_memory_allocated() >> 10 if on_gpu else 0) - before


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure what comparing replicas costs.")
    parser.add_argument("--steps", type=int, default=1000, help="how many to time; 16 or more")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    given = parser.parse_args()
    if given.steps < 16:
        parser.error("--steps must be 16 or more")
    plan = Plan(False, given.device)
    run = functools.partial(on_ranks, world="checked_nccl")
    parameters = LAYERS * (WIDTH + 1) * WIDTH
    kib = run(lambda: memory(plan))
    print(f"Replicas of {parameters:,} parameters in {2 * LAYERS} tensors, on two ranks:")
    print(f"- Memory grows by {kib} KiB, {kib * 1024 / (4 * parameters):.2%} of the model's size.")
    always = run(lambda: any_step(plan))
    print(f"- Every step takes {duration(always)} longer.", flush=True)
    step, extras = run(lambda: sampled_steps(plan, given.steps), limit_s=3600)
    low, middle, high = statistics.quantiles(extras, method="inclusive")
    print(
        f"- A step takes {duration(step)}, and a sampled one {duration(middle)} more "
        f"({duration(low)} to {duration(high)}; {len(extras)} timed)."
    )
    samples = sum(map(is_sampled, range(1, 1001)))
    share = (samples * statistics.mean(extras) / 1000 + always) / step
    print(f"- The first 1,000 steps have {samples} samples, and take {share:.2%} longer.")


if __name__ == "__main__":
    main()
