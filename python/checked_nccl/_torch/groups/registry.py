"""Gives checked backends their names. `import torch` runs this, so it loads nothing heavy."""

import functools
import re
from collections.abc import KeysView
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from checked_nccl._torch.base import patches

registered: dict[str, dict[str, str]] = {}
"""For each name, the inner backend's name for each device type."""


def is_built_in(name: str) -> bool:
    """Whether CHECKED_NCCL=1 checks the groups of that backend."""
    return name.startswith(("gloo", "nccl"))


class _Plugins(dict[str, Any]):
    """Up to 2.13, torch treats a "cpu:gloo" group differently if `keys()` lists any plugin."""

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return {name: None for name in self if name.lower() not in registered}.keys()


def hide_plugins(plugins: dict[str, Any]) -> None:
    dist.Backend._plugins = _Plugins(plugins)


class _DefaultTimeout(timedelta):
    """The program gave none. torch's own constant cannot tell that, as programs pass it too."""


def timeout_for(backend: str, given: timedelta) -> timedelta:
    """torch knows NCCL's shorter default only by that name."""
    nccl = dist.constants.default_pg_nccl_timeout if backend.startswith("nccl") else None
    return nccl if nccl and isinstance(given, _DefaultTimeout) else given


def default_timeout(original: patches.Original, backend: Any) -> Any:
    """This changes nothing for a backend that is not ours."""
    timeout = original(backend)
    ours = registered.keys() & re.split("[:,]", str(backend).lower())
    return _DefaultTimeout(seconds=timeout.total_seconds()) if ours else timeout


def register(name: str, create: patches.Original, *, cpu: str | None, cuda: str | None) -> None:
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
    patches.apply("import")
    creator = functools.partial(create, name)
    dist.Backend.register_backend(name, creator, extended_api=True, devices=list(inner))
