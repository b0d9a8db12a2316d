"""Groups that are made under the name of a checked backend, such as "checked_nccl"."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from checked_nccl._torch.base import native, patches
from checked_nccl._torch.base.frames import Given
from checked_nccl._torch.groups import inner as _inner
from checked_nccl._torch.groups import registry, unchecked

_recorders: set[str] = set()
"""torch's own list of the backends that need no flight recorder added, where it has one."""


def keep_recorders(listed: set[str]) -> None:
    global _recorders
    _recorders = listed


def create(name: str, given: Given, common: Any, options: Any) -> Any:
    """`common` is torch's _DistributedBackendOptions, and `options` the program's pg_options."""
    group: dist.ProcessGroup = getattr(common, "process_group", None) or given["pg"]
    config = given["backend_config"].get_device_backend_map()
    alone = set(config.values()) == {name}
    inner = {
        device: backend
        for device, backend in registry.registered[name].items()
        if (device in config if alone else device == given["device"])
        and _inner.usable(device, backend)
    }
    if not inner:
        raise RuntimeError(f"checked_nccl: backend {name!r} has no device to serve on this machine")
    for backend in inner.values():
        _inner.require(backend)

    like_nccl = alone and inner.get("cuda", "").startswith("nccl")
    store = common.store
    new: Any = unchecked.NewGroup()
    if not unchecked.must_be(given, store, "named group"):
        native.load()
        from checked_nccl._torch.groups import groups

        patches.apply("named group")
        new = groups.NewGroup(given, store, inner, like_nccl=like_nccl, fresh_keys=True)
    if _recorders.issuperset(inner.values()):
        _recorders.add(name)
    made: dict[str, Any] = {}
    with new.making():
        rendezvous = new.job.rendezvous_id() if new.job else 0
        for device, backend in inner.items():
            if backend not in made:
                # torchrun's store outlives a job, and Gloo would dial the last one's addresses.
                common.store = dist.PrefixStore(f"{rendezvous}/{backend}/", store)
                common.timeout = registry.timeout_for(backend, given["timeout"])
                # pg_options and splitting are for the accelerator's backend, where there is one.
                main = backend == list(inner.values())[-1]
                split_from = given["split_from"] if main else None
                made[backend] = new.make(backend, common, options if main else None, split_from)
            if not alone:
                return new.wrap(device, made[backend])
            kind = _backend_type(backend, device, inner)
            new.attach(group, torch.device(device), kind, made[backend])
            group._set_default_backend(kind)
        if new.job and like_nccl and not group.bound_device_id:
            groups.share_barriers(group)
    return group


def _backend_type(backend: str, device: str, inner: dict[str, str]) -> Any:
    """A group holds one backend of each type, and the checker of Gloo takes CUSTOM."""
    types = dist.ProcessGroup.BackendType
    kind = dist.Backend.backend_type_map.get(backend, types.CUSTOM)
    if kind == types.CUSTOM and len(set(inner.values())) > 1:
        return types.MPI if device == "cpu" else types.XCCL
    return kind


def get_backend(original: patches.Original, *args: Any, **kwargs: Any) -> Any:
    """Some of torch goes by the name, and is told that of the backend which will serve it."""
    name = original(*args, **kwargs)
    if torch.compiler.is_compiling():
        return name
    inner = registry.registered.get(name)
    asker = sys._getframe(2)
    if inner and asker.f_code.co_name == "monitored_barrier":  # Up to 2.13.
        device = "cpu"
    elif inner and asker.f_code.co_filename.endswith("torch/distributed/nn/functional.py"):
        values = tree_leaves(list(asker.f_locals.values()))
        device = "cuda" if any(getattr(value, "is_cuda", False) for value in values) else "cpu"
    else:
        return name
    return {"gloo": dist.Backend.GLOO, "nccl": dist.Backend.NCCL}.get(inner.get(device, ""), name)
