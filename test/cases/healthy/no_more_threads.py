"""After a long evaluation the job cannot start another thread, as under a pod's limit."""

import os
import resource
import time

import torch
from job import finish, start

CASE = {"ranks": 2, "stage": "harmless", "as_root": True, "limit_s": 45}

rank, world = start()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
model(torch.randn(2, 4)).sum().backward()
time.sleep(11)
os.setuid(54321 + rank)
resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
for step in range(5):
    time.sleep(0.1 * rank)
    model(torch.randn(2, 4)).sum().backward()
finish()
