"""Watches torch make its groups. Under CHECKED_NCCL=1, it checks those made as "nccl" or "gloo"."""

import functools
import inspect
import threading
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from checked_nccl._torch.base import native, patches
from checked_nccl._torch.base.frames import Given
from checked_nccl._torch.base.patches import Original
from checked_nccl._torch.groups import registry, unchecked

_making = threading.local()
_signature = functools.cache(inspect.signature)


def new_process_group(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Every rank comes here for every group, including those that it is not in."""
    bound = _signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    given = Given(bound.arguments)
    members = list(given["global_ranks_in_group"])
    if given["pg_tag"] and c10d._find_pg_by_ranks_and_tag(given["pg_tag"], members):
        return original(*args, **kwargs)
    if members and "checked group" in patches.reached:
        from checked_nccl._torch.groups import splits

        splits.announce_new_group(given)
    inner = {}
    if "CHECKED_NCCL=1" in patches.reached and (not members or dist.get_rank() in members):
        config = c10d.BackendConfig(given["backend"]).get_device_backend_map()
        inner = {d: str(name) for d, name in config.items() if registry.is_built_in(name)}
    if not inner:
        return original(*args, **kwargs)
    name, timeout = given["group_name"], given["timeout"]
    c10d._check_valid_timeout(timeout)
    store = dist.PrefixStore(f"{name}/", given["store"])
    if unchecked.must_be(given, store):
        return original(*args, **kwargs)
    native.load()
    from checked_nccl._torch.groups import groups

    new = groups.NewGroup(given, store, inner, optional=groups.is_separate_job(given))
    with new.making():
        _making.group = new
        try:
            return original(*args, **kwargs)
        finally:
            _making.group = None


def register_backend(original: Original, group: dist.ProcessGroup, *args: Any, **kw: Any) -> None:
    new, _making.group = getattr(_making, "group", None), None  # `attach` comes here too.
    try:
        if new is None:
            original(group, *args, **kw)
        else:
            new.attach(group, *args)
    finally:
        _making.group = new
