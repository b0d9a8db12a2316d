"""Rank 1 skips a branch with a cross-rank normalisation, as its clip has no earlier frame."""

import torch
import torch.distributed as dist
from job import finish, start, wrong_result_used
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CASE = {
    "ranks": 3,
    "stage": "causes",
    "kind": "mismatch",
    "suspects": [1],
    "mentions": ["all_reduce"],
    "avoids": ["dropped a step"],
    "told": [0, 1, 2],
    "limit_s": 30,
}


def centred(x: torch.Tensor) -> torch.Tensor:
    """Stands in for SyncBatchNorm, which needs a GPU."""
    mean = x.detach().mean(0)
    dist.all_reduce(mean)  # blame
    return x - mean / dist.get_world_size()


class Tracker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frame, self.motion = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x: torch.Tensor, has_history: bool) -> torch.Tensor:
        x = self.frame(x)
        return centred(self.motion(x)) if has_history else x


rank, world = start()
model = DistributedDataParallel(Tracker(), find_unused_parameters=True)
for step, batch in enumerate(torch.rand(6, 3, 4)):
    model(batch + rank, not (rank == 1 and step == 3)).sum().backward()  # blame
wrong_result_used()
finish()
