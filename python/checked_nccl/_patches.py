"""Every change that is made to torch. None is made until a program asks for checking."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from checked_nccl import _native

if TYPE_CHECKING:
    from checked_nccl._groups import NewGroup

_Around = Callable[..., Any]


class _Making(threading.local):
    group: "NewGroup | None" = None


_making = _Making()
_builtin_groups_checked = False
_over_gloo: set[str] = set()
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
    if inner.get("cpu") == "gloo":
        _over_gloo.add(name)
    # Newer versions add a flight recorder to any backend that is not listed as having its own.
    recording: set[str] = getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    if recording.issuperset(inner.values()):
        recording.add(name)
    _watch_creation()
    _support()


@functools.cache
def _watch_creation() -> None:
    _wrap(c10d, "_new_process_group_helper", _new_process_group)


@functools.cache
def _support() -> None:
    from checked_nccl import _ddp

    _wrap(c10d, "_get_split_source", _split_source)
    _wrap(dist.ProcessGroup, "split_group", _split_group)
    if not hasattr(c10d, "set_timeout"):
        _wrap(c10d, "_set_pg_timeout", _set_timeout)
    if "get_backend" in inspect.unwrap(c10d.monitored_barrier).__code__.co_names:
        _wrap(c10d, "get_backend", _get_backend)
        _wrap(dist, "get_backend", _get_backend)
    parallel = torch.nn.parallel.distributed
    _wrap(parallel, "_verify_param_shape_across_processes", _ddp.verify_parameters)
    _wrap(parallel.DistributedDataParallel, "_pre_forward", _ddp.pre_forward)
    _wrap(parallel.DistributedDataParallel, "_post_forward", _ddp.post_forward)
    scaler: Any = torch.amp.GradScaler
    _watch_scaler(scaler)
    scaler.__init_subclass__ = classmethod(_watch_scaler)


def _watch_scaler(kind: type) -> None:
    """FSDP's and Megatron's scalers replace these methods without calling the base class's."""
    from checked_nccl import _scaler

    for name, around in (("scale", _scaler.scale), ("update", _scaler.update)):
        if name in vars(kind):
            _wrap(kind, name, around)
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        _watch_scaler(subclass)


def _new_process_group(original: _Around, *args: Any, **kwargs: Any) -> Any:
    """Every rank comes here for every group, including those that it is not in."""
    given = _signature(original).bind(*args, **kwargs).arguments
    name, members = given["group_name"], list(given["global_ranks_in_group"])
    if members and "checked_nccl._groups" in sys.modules:
        sys.modules["checked_nccl._groups"].note_creation(name, members)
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
    members, tag = list(given["global_ranks_in_group"]), given.get("pg_tag")
    if members and dist.get_rank() not in members:
        return None
    if tag and c10d._find_pg_by_ranks_and_tag(tag, members):
        return None
    config = c10d.BackendConfig(given["backend"]).get_device_backend_map()
    inner = {d: str(name) for d, name in config.items() if name.startswith(("gloo", "nccl"))}
    if not inner:
        return None
    _native.load()
    from checked_nccl._groups import NewGroup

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


def _split_source(original: _Around, *args: Any, **kwargs: Any) -> Any:
    """A new NCCL communicator can only be split from a real one."""
    from checked_nccl._C import ProcessGroupChecked

    source = original(*args, **kwargs)
    return source.inner if isinstance(source, ProcessGroupChecked) else source


def _split_group(original: _Around, *args: Any, **kwargs: Any) -> Any:
    from checked_nccl import _groups

    child = original(*args, **kwargs)
    for device in child._device_types if child is not None else ():
        checked = _groups.checked_backend(child, device)
        if checked is not None and checked.inner.name() == "gloo":
            _groups.register_gloo(child, device, checked)
    return child


def _set_timeout(original: _Around, timeout: Any, group: Any = None) -> None:
    """Up to 2.13, this goes by a backend's class, and so passes over the checker."""
    from checked_nccl import _groups

    target = group or c10d._get_default_group()
    devices = target._device_types if isinstance(target, dist.ProcessGroup) else []
    checked = [_groups.checked_backend(target, device) for device in devices]
    for backend in filter(None, checked):
        backend._set_default_timeout(timeout)
    if not checked or not all(checked):
        original(timeout, group)


def _get_backend(original: _Around, *args: Any, **kwargs: Any) -> Any:
    """Up to 2.13, monitored_barrier and the autograd all_to_all work only if told "gloo"."""
    name = original(*args, **kwargs)
    asker = sys._getframe(2).f_code
    needs_gloo = asker.co_name == "monitored_barrier" or asker.co_filename.endswith(
        "torch/distributed/nn/functional.py"
    )
    return dist.Backend.GLOO if needs_gloo and name in _over_gloo else name
