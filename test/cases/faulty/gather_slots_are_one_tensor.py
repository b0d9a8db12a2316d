"""The output list repeats one tensor, so every slot ends up with the last rank's score."""

import torch
import torch.distributed as dist
from job import finish, start

CASE = {
    "ranks": 3,
    "stage": "silent",
    "kind": "misuse",
    "suspects": [],
    "mentions": ["all_gather", "share"],
    "avoids": ["the network"],
    "told": [0],
    "outcome": "clean",
    "severity": "warning",
}

rank, world = start()
score = torch.tensor([10.0 + rank])
scores = [torch.empty(1)] * world
dist.all_gather(scores, score)  # blame
finish()
