"""A background save shares the training loop's group, so their calls interleave by timing."""

import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from job import finish, start, wrong_result_used

CASE = {
    "ranks": 3,
    "stage": "causes",
    "kind": "mismatch",
    "suspects": [1],
    "mentions": ["barrier", "thread", "checkpoint"],
    "told": [0, 1, 2],
    "limit_s": 30,
}


class SlowToPlan(dcp.DefaultSavePlanner):
    """Fixes the timing: the saving thread is late on all ranks but 1, where the main thread is."""

    def create_local_plan(self):
        time.sleep(0 if dist.get_rank() == 1 else 2)
        return super().create_local_plan()


rank, world = start()
saving = dcp.async_save({"weight": torch.ones(8)}, checkpoint_id="saved", planner=SlowToPlan())
time.sleep(2 if rank == 1 else 0)
dist.barrier()  # blame
saving.result()
wrong_result_used()
finish()
