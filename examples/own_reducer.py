"""A hand-written reducer never sends its bucket, because a parameter went unused on rank 1.

The twin does what Apex does: at the end of backward, it sends what has not been sent.
"""

import torch
import torch.distributed as dist
from launcher import join
from torch import nn

arguments = join(ranks=3)
trunk, head = nn.Linear(4, 2), nn.Linear(4, 2)
parameters = [*trunk.parameters(), *head.parameters()]
ready: list[torch.Tensor] = []


def send_bucket() -> None:
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    bucket = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(bucket)
    for parameter, part in zip(
        parameters, bucket.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.grad = part.view_as(parameter) / dist.get_world_size()
    ready.clear()


def on_gradient(parameter: torch.Tensor) -> None:
    ready.append(parameter)
    if len(ready) == len(parameters):
        send_bucket()


for parameter in parameters:
    parameter.register_post_accumulate_grad_hook(on_gradient)
optimizer = torch.optim.SGD(parameters, lr=0.1)

for step in range(3):
    optimizer.zero_grad()
    batch = torch.rand(3, 4)
    loss = trunk(batch).sum()
    if (dist.get_rank(), step) != (1, 2):  # This batch has no labels for the head.
        loss = loss + head(batch).sum()
    loss.backward()
    if arguments.fixed and ready:
        send_bucket()
    dist.all_reduce(loss.detach())
    optimizer.step()
dist.destroy_process_group()
