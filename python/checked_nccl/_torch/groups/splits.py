"""NCCL makes some groups by splitting another's communicator, which is a call of all its ranks."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from checked_nccl import _C
from checked_nccl._torch.base.patches import Original
from checked_nccl._torch.groups import groups, registry

_CUDA = torch.device("cuda")


def announce_new_group(given: dict[str, Any]) -> None:
    """Record a `new_group`. If it will split the default group, check it before it can block."""
    world, members = c10d._get_default_group(), list(given["global_ranks_in_group"])
    if job := groups.running_job():
        job.note_creation(given["group_name"], members)
    parent = groups.checked_backend(world, _CUDA)
    if parent is None or not world.bound_device_id or not parent.over_nccl:
        return
    asks_for_backend = len(inspect.signature(c10d._get_split_source).parameters) > 1
    source = c10d._get_split_source(world, *[given["backend"]] * asks_for_backend)
    backend = str(c10d.BackendConfig(given["backend"]).get_device_backend_map().get("cuda"))
    over_nccl = registry.registered.get(backend, {}).get("cuda", backend).startswith("nccl")
    lazy = getattr(given["backend_options"], "lazy_init", False)
    # torch has the ranks outside the group take part, whether or not its members will.
    if source and not lazy and (over_nccl or world.rank() not in members):
        parent.announce_new_group(members, given["timeout"])


def unwrapped(backend: Any) -> Any:
    return backend.inner if isinstance(backend, _C.ProcessGroupChecked) else backend


def split_source(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A new NCCL communicator can only be split from a real one."""
    return unwrapped(original(*args, **kwargs))


def supports_encryption(original: Original, backend: Any) -> Any:
    """torch goes by the name of the backend's type."""
    return original(unwrapped(backend))


def split_group(
    original: Original, parent: dist.ProcessGroup, ranks: list[int], *args: Any, **kwargs: Any
) -> Any:
    on_gpu = groups.checked_backend(parent, _CUDA)
    devices = kwargs.get("device_types")
    splits_gpu = not devices or any(device.type == "cuda" for device in devices)
    if on_gpu is not None and on_gpu.over_nccl and splits_gpu:
        if timeout := kwargs.get("timeout"):
            kwargs["timeout"] = registry.timeout_for("nccl", timeout)
        on_gpu.announce_split(ranks, kwargs.get("timeout") or dist.default_pg_timeout)
    child = original(parent, ranks, *args, **kwargs)
    if child is None:
        return None
    for device in child._device_types:
        checked = groups.checked_backend(child, device)
        if checked is not None and checked.inner.name() == "gloo":
            groups.register_gloo(child, device, checked)
    if on_gpu is not None and on_gpu.shares_barriers:
        groups.share_barriers(child)
    return child
