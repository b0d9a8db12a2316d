"""Several forward passes for one backward, with a conditional layer and uneven chunks.

DDP says "finished reduction", or with --find-unused "marked ready only once". The twin makes one
forward pass for each chunk, inside Join.
"""

import argparse
from contextlib import nullcontext

import torch
import torch.distributed as dist
from launcher import join
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel


class EventModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.enter, self.update = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, events: list[tuple[torch.Tensor, bool]]) -> torch.Tensor:
        inputs = [self.enter(event) if is_new else event for event, is_new in events]
        loss: torch.Tensor = self.update(torch.stack(inputs)).square().sum()
        return loss


parser = argparse.ArgumentParser()
parser.add_argument("--find-unused", action="store_true")
arguments = join(ranks=3, parser=parser)
rank = dist.get_rank()
find_unused = arguments.find_unused or arguments.fixed
model = DistributedDataParallel(EventModel(), find_unused_parameters=find_unused)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

with Join([model]) if arguments.fixed else nullcontext():
    for number in range(3 if rank == 1 else 4):
        has_new_node = (rank, number) != (1, 1)
        chunk = [(torch.rand(4), has_new_node and index == 0) for index in range(3)]
        optimizer.zero_grad()
        passes = [chunk] if arguments.fixed else [[event] for event in chunk]
        torch.stack([model(events) for events in passes]).sum().backward()
        optimizer.step()
dist.destroy_process_group()
