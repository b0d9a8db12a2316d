"""Gives checked backends their names. `import torch` runs this, so it loads nothing heavy."""

import functools
import re
import sys
from collections.abc import KeysView
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from checked_nccl._torch import native

registered: dict[str, dict[str, str]] = {}
"""For each name, the inner backend's name for each device type."""


class _Plugins(dict[str, Any]):
    """Up to 2.13, torch treats a "cpu:gloo" group differently if `keys()` lists any plugin."""

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return {name: None for name in self if name.lower() not in registered}.keys()


class _DefaultTimeout(timedelta):
    """The program gave none. torch's own constant cannot tell that, as programs pass it too."""


def timeout_for(backend: str, given: timedelta) -> timedelta:
    """torch knows NCCL's shorter default only by that name."""
    nccl = dist.constants.default_pg_nccl_timeout if backend.startswith("nccl") else None
    return nccl if nccl and isinstance(given, _DefaultTimeout) else given


@functools.cache
def _mark_default_timeouts() -> None:
    """This changes nothing for a backend that is not ours."""
    original = dist.distributed_c10d._get_default_timeout

    @functools.wraps(original)
    def marked(backend: Any) -> timedelta:
        timeout = original(backend)
        ours = registered.keys() & re.split("[:,]", str(backend).lower())
        return _DefaultTimeout(seconds=timeout.total_seconds()) if ours else timeout

    dist.distributed_c10d._get_default_timeout = marked


def register(name: str, *, cpu: str | None, cuda: str | None) -> None:
    given = {"cpu": cpu, "cuda": cuda}
    for value in (name, *(backend for backend in given.values() if backend is not None)):
        if not isinstance(value, str) or not re.fullmatch(r"[\w-]+", value):
            raise ValueError(f"checked_nccl.register: {value!r} is not a backend's name")
    name = name.lower()
    inner = {device: backend.lower() for device, backend in given.items() if backend}
    if not inner:
        raise ValueError("checked_nccl.register: name an inner backend with cpu= or cuda=")
    if checked := [backend for backend in inner.values() if backend in (name, *registered)]:
        raise ValueError(f"checked_nccl.register: {checked[0]!r} is a checked backend itself")
    if registered.get(name) == inner:
        return
    if name in dist.Backend.backend_list:
        raise ValueError(f"checked_nccl.register: there is already a backend named {name!r}")
    registered[name] = inner
    _mark_default_timeouts()
    if not hasattr(dist.Backend, "_ensure_backend_registered"):
        dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    creator = functools.partial(_create, name)
    dist.Backend.register_backend(name, creator, extended_api=True, devices=list(inner))


def _create(name: str, common: Any, options: Any) -> Any:
    native.load()
    from checked_nccl._torch import groups, patches
    from checked_nccl._torch import inner as _inner

    # torch tells a creator neither the device nor, before 2.14, the group that it has begun.
    making = sys._getframe(1).f_locals
    group: dist.ProcessGroup = getattr(common, "process_group", None) or making["pg"]
    config = making["backend_config"].get_device_backend_map()
    alone = set(config.values()) == {name}
    inner = {
        device: backend
        for device, backend in registered[name].items()
        if (device in config if alone else device == making["device"])
        and _inner.usable(device, backend)
    }
    if not inner:
        raise RuntimeError(f"checked_nccl: backend {name!r} has no device to serve on this machine")
    for backend in inner.values():
        _inner.require(backend)
    patches.support_checked_groups(name, inner)

    new = groups.NewGroup(
        name=common.group_id,
        description=making.get("group_desc") or "",
        members=list(common.global_ranks_in_group),
        index=common.group_rank,
        size=common.group_size,
        store=common.store,
        timeout=making["timeout"],
        inner=inner,
        device_id=making.get("device_id"),
        fresh_keys=True,
        like_nccl=alone and inner.get("cuda", "").startswith("nccl"),
        options=options,
    )
    made: dict[str, Any] = {}
    try:
        new.open()
        for device, backend in inner.items():
            if backend not in made:
                # pg_options and splitting are for the accelerator's backend, where there is one.
                main = backend == list(inner.values())[-1]
                # torchrun's store outlives a job, and Gloo would dial the last one's addresses.
                common.store = dist.PrefixStore(f"{new.meeting_id}/{backend}/", new.store)
                common.timeout = timeout_for(backend, new.timeout)
                split_from = making.get("split_from") if main else None
                made[backend] = new.make(backend, common, options if main else None, split_from)
            if not alone:
                new.finish()
                return new.wrap(device, made[backend])
            kind = _backend_type(backend, device, inner)
            new.attach(group, torch.device(device), kind, made[backend])
            group._set_default_backend(kind)
        new.finish()
        if new.like_nccl and not group.bound_device_id:
            groups.share_barriers(group)
    except BaseException:
        new.abandon()
        raise
    return group


def _backend_type(backend: str, device: str, inner: dict[str, str]) -> Any:
    """A group holds one backend of each type, and the checker of Gloo takes CUSTOM."""
    types = dist.ProcessGroup.BackendType
    kind = dist.Backend.backend_type_map.get(backend, types.CUSTOM)
    if kind == types.CUSTOM and len(set(inner.values())) > 1:
        return types.MPI if device == "cpu" else types.XCCL
    return kind
