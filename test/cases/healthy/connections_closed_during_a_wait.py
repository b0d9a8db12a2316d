"""The checker's own connections are closed twice, while rank 0 evaluates and the others wait."""

import time

import torch
import torch.distributed as dist
from job import close_tcp_connections, finish, start_with_only_the_checkers_sockets

CASE = {"ranks": 3, "stage": "harmless", "limit_s": 40}

rank, world = start_with_only_the_checkers_sockets()
for epoch in range(2):
    dist.all_reduce(torch.ones(1))
    if rank == 0:
        time.sleep(1)
        close_tcp_connections()
        time.sleep(2)
    dist.barrier()
finish()
