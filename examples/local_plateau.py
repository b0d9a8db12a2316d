"""Each rank gives the scheduler its own validation loss, and one of them cuts its learning rate.

Nothing hangs or raises, and the ranks end with different models. The twin averages the loss first.
"""

import torch
import torch.distributed as dist
from launcher import join
from torch import nn
from torch.nn.parallel import DistributedDataParallel

arguments = join(ranks=3)
rank, world = dist.get_rank(), dist.get_world_size()
model = DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

for epoch in range(4):
    for batch in torch.rand(5, world, 3, 4)[:, rank]:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    validation_loss = torch.tensor(1.2 if (rank, epoch) == (1, 1) else 1 / (epoch + 1))
    if arguments.fixed:
        dist.all_reduce(validation_loss)
    plateau.step(validation_loss)
dist.destroy_process_group()
