"""Rank 1 dies inside backward() with a RuntimeError that has no message.

The twin's gradient function copes with the input that tripped it.
"""

from typing import Any

import torch
import torch.distributed as dist
from launcher import join
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class NormalisedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: torch.Tensor) -> torch.Tensor:
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        norm: torch.Tensor = gradient.norm()
        if norm == 0 and not arguments.fixed:
            raise RuntimeError
        return gradient / norm.clamp(min=1e-6)


arguments = join(ranks=3)
model = DistributedDataParallel(nn.Linear(4, 2))

for step in range(3):
    weights = torch.full((3, 1), 0.0 if (dist.get_rank(), step) == (1, 2) else 1.0)
    loss = (NormalisedGradient.apply(model(torch.rand(3, 4))) * weights).sum()
    loss.backward()
dist.destroy_process_group()
