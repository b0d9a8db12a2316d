"""Seeded random programs in Python's own ways. Each rank writes down what it saw.

A step is a call, a way to wait for it, and up to three settings around both. The seed fixes those
for all ranks, but each rank has its own delays and its own way to wait.
"""

import asyncio
import collections
import contextlib
import functools
import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from job import finish, start

import checked_nccl

rank, world = start(60)
checked = os.environ["BACKEND"] != "gloo"
side, turns = dist.new_group(backend="gloo"), dist.new_group(backend="gloo")
pool = ThreadPoolExecutor(1)
signals = collections.Counter()
for number in (signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: signals.update([signal.Signals(number).name]))


class Step:
    def __init__(self, seed):
        self.common, self.own = random.Random(seed), random.Random(f"{seed} {rank}")
        self.settings = self.common.sample(SETTINGS, self.common.randint(0, 3))
        self.call = self.common.choice(CALLS)
        self.wait = self.own.choice(WAITS)
        self.root = self.common.randrange(world)
        self.rebinds = self.common.random() < 0.4
        # Now and then a rank is late enough for the others to look for a fault.
        self.delay_s = 0.3 if self.own.random() < 0.01 else self.own.choice([0, 0, 0.002])
        size = self.common.choice([1, 3, 200])
        values = torch.Generator().manual_seed(seed * world + rank)
        self.tensors = [torch.randn(size * n, generator=values) for n in (1, 1, world, world)]
        self.memory = [tensor.data for tensor in self.tensors]
        self.group, self.after_call = None, lambda: None

    def run(self):
        action = self.act
        for setting in self.settings:
            action = functools.partial(setting, self, action)
        action()
        used = [self.call, self.wait, *self.settings]
        return {
            "used": [part.__name__ for part in used] + ["rebinding"] * self.rebinds,
            "values": [own.tolist() for own in self.memory],
            "signals": dict(signals),
        }

    def act(self):
        time.sleep(self.delay_s)
        is_message = self.call is ring
        # Gloo's threads read a collective's tensors just after its launch. So only a rank whose
        # launch is sure to be deferred can rebind those.
        one_goes_first = self.rebinds and checked and not is_message
        if one_goes_first and rank != self.root:
            dist.barrier(turns)
        works = self.call(self, *self.tensors, group=self.group, async_op=True)
        if rank == self.root if one_goes_first else self.rebinds and is_message:
            for tensor in self.tensors:
                tensor.data = torch.zeros(7)
        if one_goes_first and rank == self.root:
            dist.barrier(turns)
        if not is_message:
            self.after_call()
        for work in works if is_message else [works]:
            # These Works of Gloo's have no future, and end only in `wait`.
            passive = is_message or self.call is reduce_scatter
            self.wait(work, passive)


def all_reduce(step, one, *_, **options):
    return dist.all_reduce(one, **options)


def broadcast(step, one, *_, **options):
    return dist.broadcast(one, step.root, **options)


def all_gather(step, one, other, whole, _, **options):
    return dist.all_gather(list(whole.chunk(world)), one, **options)


def reduce_scatter(step, one, other, whole, _, **options):
    return dist.reduce_scatter_tensor(one, whole, **options)


def all_to_all(step, one, other, whole, routed, **options):
    return dist.all_to_all_single(routed, whole, **options)


def ring(step, one, other, *_, group, async_op):
    source = None if step.root == rank else (rank - 1) % world
    tag = step.common.randrange(1 << 20)
    return [dist.isend(one, (rank + 1) % world, group, tag), dist.irecv(other, source, group, tag)]


def plainly(work, passive):
    assert work.wait()


def with_timeout(work, passive):
    assert work.wait(timedelta(seconds=120))


def polling(work, passive):
    for _ in range(20 if passive else 10**5):
        if work.is_completed():
            break
        time.sleep(0.0005)
    assert not passive or work.wait()


def derived_future(work, passive):
    if passive:
        assert work.wait()
    else:
        torch.futures.wait_all([work.get_future().then(lambda done: done.wait()) for _ in "ab"])


def in_task(step, action):
    """Another task is in a block that differs between the ranks, and may end before or after."""

    async def rival():
        with checked_nccl.label(f"rank {rank}"):
            for _ in range(step.own.randint(1, 4)):
                await asyncio.sleep(0)

    async def own():
        with checked_nccl.label("task"):
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            action()

    async def main():
        await asyncio.gather(*step.own.sample([rival(), own()], 2))

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(main())


def in_thread(step, action):
    with checked_nccl.label("left behind"):
        pool.submit(action).result()


def in_callback(step, action):
    group = step.common.choice([None, side])
    future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
    future.then(lambda _: action()).wait()


def under_signal(step, action):
    number = step.own.choice([signal.SIGINT, signal.SIGUSR1])
    sender = threading.Timer(0.001, signal.pthread_kill, (threading.main_thread().ident, number))
    sender.start()
    action()
    sender.join()


def in_handler(step, action):
    """The call's group is destroyed before the call has ended, while an exception is handled."""
    step.group = dist.new_group()
    try:
        next(iter([]))
    except StopIteration:
        step.after_call = lambda: dist.destroy_process_group(step.group)
        action()


CALLS = [all_reduce, broadcast, all_gather, reduce_scatter, all_to_all, ring, ring]
WAITS = [plainly, with_timeout, polling, derived_future]
SETTINGS = [in_task, in_thread, in_callback, under_signal, in_handler]

first = int(os.environ["FIRST_SEED"])
seen = [Step(seed).run() for seed in range(first, first + int(os.environ["SEEDS"]))]
finish()
with open(f"seen{rank}.json", "w") as file:
    json.dump(seen, file)
