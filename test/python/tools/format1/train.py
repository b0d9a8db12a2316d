"""Wrote the files beside it, once for each fault, on three ranks. See README.md."""

import sys
import time

import torch
import torch.distributed as dist

import checked_nccl

fault = sys.argv[1]
dist.init_process_group("checked_nccl")
rank = dist.get_rank()
pair = dist.new_group([0, 1])
x = torch.ones(2)
with checked_nccl.label("warm-up"):
    dist.all_reduce(x)
if rank == 0:
    dist.send(x, 1, pair, tag=7)
elif rank == 1:
    dist.recv(x, 0, pair, tag=7)

if fault == "mismatch":
    if rank == 2:
        dist.all_reduce(x)
        x = torch.ones(3)
    else:
        dist.all_reduce(x)
    time.sleep(1)
elif fault == "rank_lost" and rank == 2:
    raise ValueError("no such batch")
elif fault == "deadlock" and rank < 2:
    dist.recv(x, 1 - rank)
elif fault == "timeout" and rank == 2:
    time.sleep(8)
elif fault == "bad_value" and rank == 2:
    x[0] = float("nan")
with checked_nccl.check_values():
    dist.all_reduce(x)
