"""DDP's "Expected to have finished reduction in the prior iteration", from rank 2 alone.

The twin tells DDP that parameters can go unused.
"""

import torch
import torch.distributed as dist
from launcher import join
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.classes, self.boxes = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, images: torch.Tensor, has_boxes: bool) -> torch.Tensor:
        loss: torch.Tensor = self.classes(images).sum()
        return loss + self.boxes(images).sum() if has_boxes else loss


arguments = join(ranks=3)
model = DistributedDataParallel(Detector(), find_unused_parameters=arguments.fixed)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(3):
    optimizer.zero_grad()
    loss = model(torch.rand(3, 4), has_boxes=(dist.get_rank(), step) != (2, 1))
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
