"""An ignored embedding table is stepped while DDP's all_reduce is in flight."""

import torch
from job import finish, start
from torch.nn.parallel import DistributedDataParallel

CASE = {"ranks": 2, "stage": "harmless", "torch": "2.15", "limit_s": 40}

rank, world = start()
net = torch.nn.Sequential(torch.nn.Embedding(10, 8), torch.nn.Linear(8, 1))
DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["0.weight"])
model = DistributedDataParallel(net)
model.require_manual_backward_finalization = True
table, dense = (torch.optim.SGD(part.parameters(), 0.1) for part in net)
for step in range(4):
    model(torch.tensor([rank, step])).sum().backward()
    table.step()
    model.finalize_backward()
    dense.step()
    model.zero_grad()
finish()
