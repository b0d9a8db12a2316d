"""Every change that is made to torch. None is made until a program asks for checking.

The one exception is in `_registry.py`, since torch asks for a default timeout before anything else.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

from checked_nccl._torch import native, registry

if TYPE_CHECKING:
    from checked_nccl._torch.groups import NewGroup

_Around = Callable[..., Any]


class _Making(threading.local):
    group: "NewGroup | None" = None


_making = _Making()
_builtin_groups_checked = False
_signature = functools.cache(inspect.signature)


def _wrap(owner: object, name: str, around: _Around) -> None:
    """Route `owner.name` through `around(original, ...)`, if this torch has it."""
    if original := getattr(owner, name, None):

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        _hide_from_compiler(patched)
        setattr(owner, name, patched)


def _hide_from_compiler(function: Callable[..., Any]) -> None:
    """torch.compile leaves torch's own frames alone, but would try to compile ours."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def check_builtin_groups() -> None:
    """Check the groups that are made as "nccl" or "gloo", which keep those names."""
    global _builtin_groups_checked
    _builtin_groups_checked = True
    _watch_creation()
    _wrap(dist.ProcessGroup, "_register_backend", _register_backend)


def support_checked_groups(name: str, inner: dict[str, str]) -> None:
    # Newer versions add a flight recorder to any backend that is not listed as having its own.
    recording: set[str] = getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    if recording.issuperset(inner.values()):
        recording.add(name)
    _watch_creation()
    _support()
    _answer_for_names()


@functools.cache
def _answer_for_names() -> None:
    _wrap(c10d, "get_backend", _get_backend)
    _wrap(dist, "get_backend", _get_backend)


@functools.cache
def _watch_creation() -> None:
    _wrap(c10d, "_new_process_group_helper", _new_process_group)


@functools.cache
def _support() -> None:
    from checked_nccl._torch import ddp as _ddp
    from checked_nccl._torch import graphs, splits

    _wrap(c10d, "_get_split_source", splits.split_source)
    _wrap(c10d, "_supports_encryption_psk", splits.supports_encryption)
    _wrap(dist.ProcessGroup, "split_group", splits.split_group)
    _wrap(torch.cuda.CUDAGraph, "capture_begin", graphs.capture_begin)
    _wrap(torch.cuda.CUDAGraph, "replay", graphs.replay)
    _wrap(torch.cuda.CUDAGraph, "reset", graphs.reset)
    if not hasattr(c10d, "set_timeout"):
        _wrap(c10d, "_set_pg_timeout", _set_timeout)
    parallel = torch.nn.parallel.distributed
    _wrap(parallel, "_verify_param_shape_across_processes", _ddp.verify_parameters)
    _wrap(parallel.DistributedDataParallel, "_pre_forward", _ddp.pre_forward)
    _wrap(parallel.DistributedDataParallel, "_post_forward", _ddp.post_forward)
    scaler: Any = torch.amp.GradScaler
    _watch_scaler(scaler)
    scaler.__init_subclass__ = classmethod(_watch_scaler)


def _watch_scaler(kind: type) -> None:
    """FSDP's and Megatron's scalers replace these methods without calling the base class's."""
    from checked_nccl._torch import scaler

    for name, around in (("scale", scaler.scale), ("update", scaler.update)):
        if name in vars(kind):
            _wrap(kind, name, around)
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        _watch_scaler(subclass)


def _new_process_group(original: _Around, *args: Any, **kwargs: Any) -> Any:
    """Every rank comes here for every group, including those that it is not in."""
    given = _signature(original).bind(*args, **kwargs).arguments
    name, members = given["group_name"], list(given["global_ranks_in_group"])
    tag = given.get("pg_tag")
    if tag and c10d._find_pg_by_ranks_and_tag(tag, members):
        return original(*args, **kwargs)
    if members and "checked_nccl._torch.splits" in sys.modules:
        from checked_nccl._torch import groups, splits

        groups.note_creation(name, members)
        splits.announce_new_group(given)
    new = _builtin_group(given) if _builtin_groups_checked else None
    if new is None:
        return original(*args, **kwargs)
    try:
        new.open()
        _making.group = new
        made = original(*args, **kwargs)
        new.finish()
        return made
    except BaseException:
        new.abandon()
        raise
    finally:
        _making.group = None


def _builtin_group(given: dict[str, Any]) -> "NewGroup | None":
    members = list(given["global_ranks_in_group"])
    if members and dist.get_rank() not in members:
        return None
    config = c10d.BackendConfig(given["backend"]).get_device_backend_map()
    inner = {d: str(name) for d, name in config.items() if name.startswith(("gloo", "nccl"))}
    if not inner:
        return None
    native.load()
    from checked_nccl._torch.groups import NewGroup

    _support()
    c10d._check_valid_timeout(given.get("timeout"))
    return NewGroup(
        name=given["group_name"],
        description=given.get("group_desc") or "",
        members=members,
        index=given["group_rank"],
        size=given["group_size"],
        store=dist.PrefixStore(f"{given['group_name']}/", given["store"]),
        timeout=given["timeout"],
        inner=inner,
        device_id=given.get("device_id"),
        options=given.get("backend_options"),
    )


def _register_backend(original: _Around, group: dist.ProcessGroup, *args: Any, **kw: Any) -> None:
    new, _making.group = _making.group, None
    try:
        if new is None:
            original(group, *args, **kw)
        else:
            new.attach(group, *args)
    finally:
        _making.group = new


def _set_timeout(original: _Around, timeout: Any, group: Any = None) -> None:
    """Up to 2.13, this goes by a backend's class, and so passes over the checker."""
    from checked_nccl._torch import groups

    target = group or c10d._get_default_group()
    devices = target._device_types if isinstance(target, dist.ProcessGroup) else []
    checked = [groups.checked_backend(target, device) for device in devices]
    for backend in filter(None, checked):
        backend._set_default_timeout(timeout)
    if not checked or not all(checked):
        original(timeout, group)


def _get_backend(original: _Around, *args: Any, **kwargs: Any) -> Any:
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
