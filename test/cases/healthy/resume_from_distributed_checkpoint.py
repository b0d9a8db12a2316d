"""HSDP is built from each rank's own seed. torch steps it once before it loads the checkpoint."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from job import finish, start
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

CASE = {"ranks": 2, "stage": "harmless", "limit_s": 60}


def build(seed):
    torch.manual_seed(seed)
    model = fully_shard(torch.nn.Linear(8, 8), mesh=mesh)
    return model, torch.optim.AdamW(model.parameters())


def train(steps):
    for _ in range(steps):
        model(torch.randn(2, 8) + rank).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def state():
    names = ("model_state_dict", "optim_state_dict")
    return dict(zip(names, get_state_dict(model, optimizer), strict=True))


rank, world = start()
device = torch.get_default_device().type
mesh = dist.init_device_mesh(device, (world, 1), mesh_dim_names=("replicate", "shard"))
model, optimizer = build(0)
train(1)
dcp.save(state(), checkpoint_id="saved")
model, optimizer = build(100 + rank)
dcp.load(loaded := state(), checkpoint_id="saved")
set_state_dict(model, optimizer, **loaded)
train(3)
finish()
