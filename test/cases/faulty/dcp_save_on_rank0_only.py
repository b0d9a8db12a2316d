"""Out of torch.save habit, only rank 0 calls the distributed checkpoint's save."""

import torch
import torch.distributed.checkpoint as dcp
from job import finish, start, wrong_result_used
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CASE = {
    "ranks": 2,
    "stage": "causes",
    "kind": "mismatch",
    "suspects": [],
    "mentions": ["save"],
    "avoids": ["different numbers of batches"],
    "told": [0, 1],
    "limit_s": 30,
}

rank, world = start()
model = DistributedDataParallel(nn.Linear(4, 1))
for step, batch in enumerate(torch.rand(8, 3, 4)):
    model(batch + rank).sum().backward()  # blame
    if rank == 0 and step == 4:
        dcp.save(model.module.state_dict(), checkpoint_id="latest")  # blame
wrong_result_used()
finish()
