"""The last epoch's metrics come out wrong, because the ranks do not all reduce them once.

Every rank measures the same loss and accuracy, so the right averages are plain to see.
"""

import argparse
import sys

import torch
import torch.distributed as dist
from launcher import join

parser = argparse.ArgumentParser()
parser.add_argument("--fault", choices=["skipped", "repeated", "exit"], default="skipped")
arguments = join(ranks=4, parser=parser)
fault = None if arguments.fixed else arguments.fault
rank, world = dist.get_rank(), dist.get_world_size()


def log_metrics(epoch: int, metrics: torch.Tensor) -> None:
    dist.all_reduce(metrics)
    loss, accuracy = (metrics / world).tolist()
    print(f"epoch {epoch}: loss {loss:.3g}, accuracy {accuracy:.3g}")


def log_counts() -> None:
    samples_and_batches = torch.tensor([960, 30], dtype=torch.int32)
    dist.all_reduce(samples_and_batches)


for epoch in (1, 2, 3):
    metrics = torch.tensor([0.5, 80.0])
    if epoch == 3 and rank == 3 and fault == "skipped":
        break  # Early stopping, decided by each rank for itself.
    if epoch == 3 and rank >= 2 and fault == "exit":
        sys.exit()
    log_metrics(epoch, metrics)
if rank == 0 and fault == "repeated":
    log_metrics(epoch, metrics)  # Once more, for the final summary.
log_counts()
dist.destroy_process_group()
