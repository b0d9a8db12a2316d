"""A helper passes its group on the sender's side only, so receivers use the default one."""

import torch
import torch.distributed as dist
from job import finish, start, wrong_result_used

CASE = {
    "ranks": 4,
    "stage": "causes",
    "kind": "deadlock|mismatch",
    "suspects": {"deadlock": [], "mismatch": [1]},
    "mentions": ["broadcast", "group="],
    "told": [0, 1, 2, 3],
}


def share(batch: torch.Tensor, leader: int, group: dist.ProcessGroup) -> None:
    if dist.get_rank() == leader:
        dist.broadcast(batch, leader, group=group)  # blame
    else:
        dist.broadcast(batch, leader)  # blame


rank, world = start()
first_stage = dist.new_group([0, 1])
if rank < 2:
    share(torch.ones(4), 0, first_stage)
dist.barrier()
wrong_result_used()
finish()
