"""A c10d backend that stops mismatched and skipped collectives, and says where they are.

``init_process_group(backend="checked_nccl")`` needs no import. This package is for the rest.
"""

# `import torch` imports this package, so nothing here may import torch at the top.

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from checked_nccl import _policy
from checked_nccl._torch.base import blocks as _blocks
from checked_nccl._torch.base import native as _native

if TYPE_CHECKING:
    from pathlib import Path

    from torch import Tensor, nn
    from torch.distributed import ProcessGroup

    from checked_nccl._torch.base.errors import CollectiveError, StartupError

__all__ = [
    "CollectiveError",
    "StartupError",
    "check_replicas",
    "check_values",
    "label",
    "on_finding",
    "register",
    "save_trace",
    "stats",
    "unchecked",
]

_Callback = TypeVar("_Callback", bound=Callable[[dict[str, Any]], object])


def register(name: str, *, cpu: str | None = None, cuda: str | None = None) -> None:
    """Make ``name`` a backend that checks the calls of other backends, one for each device."""
    import torch  # noqa: F401  It loads the next module itself, and must get there first.

    from checked_nccl._torch.groups import registry

    registry.register(name, _create, cpu=cpu, cuda=cuda)


def _create(name: str, common: Any, options: Any) -> Any:
    from checked_nccl._torch.base import frames
    from checked_nccl._torch.groups import named

    # torch tells a creator neither the device nor, before 2.14, the group that it has begun.
    return named.create(name, frames.Given(sys._getframe(1).f_locals), common, options)


def label(text: str) -> AbstractContextManager[None]:
    """Add ``text`` to the fingerprint of this thread's or task's collectives. Labels nest."""
    if not isinstance(text, str):
        raise TypeError(f"checked_nccl.label takes a str, not {type(text).__name__}")
    return _blocks.block(label=text)


def unchecked() -> AbstractContextManager[None]:
    """Count this thread's or task's calls, but compare nothing except their op."""
    return _blocks.block(unchecked=True)


def check_values(
    *, finite: bool = True, result: bool = True, untouched: bool = True, every: int = 1
) -> AbstractContextManager[None]:
    """Check the values in the block's calls, or in one of `every`. All ranks must do the same.

    This replaces ``CHECKED_NCCL_VALUES`` for the block, so it can also turn checks off.
    """
    if isinstance(every, bool) or not isinstance(every, int) or not 0 < every < 2**63:
        raise ValueError(f"checked_nccl.check_values: every={every!r} is not a number above 0")
    return _blocks.block(values=(bool(finite), bool(result), bool(untouched), every))


def check_replicas(
    module_or_tensors: "nn.Module | Tensor | Mapping[str, Tensor] | Iterable[Any]",
    group: "ProcessGroup | None" = None,
) -> None:
    """Raise a `CollectiveError` on every rank unless all hold the same tensors, bit for bit.

    Every rank of the group must call it. Of a module, it compares the parameters.
    """
    if _native.is_usable():
        from checked_nccl._torch.training import comparing

        comparing.check_replicas(module_or_tensors, group)


def on_finding(callback: _Callback) -> _Callback:
    """Have `callback(report)` called with each error, warning and notice. It may decorate.

    It runs on another thread, before the error is raised or the process is ended.
    """
    if not callable(callback):
        raise TypeError(f"checked_nccl.on_finding takes a function, not {type(callback).__name__}")
    from checked_nccl import _findings

    _findings.callbacks.append(callback)
    if _native.is_usable():
        import functools

        from checked_nccl import _C

        _C.on_finding(functools.partial(_findings.call, callback))
    return callback


def stats() -> dict[str, Any]:
    """This rank's calls and bytes, how long it waited for whom, and what is and is not checked."""
    import json

    if (job := _latest_job()) is None:
        counts = ["calls", "bytes", "predicted_calls", "predicted_share", "waited_s"]
        off = {"group": "", "device": "", "check": "calls", "on": False, "failed": True}
        coverage = [off | {"why": "this job is not checked", "since": 0, "skipped": 0}]
        lists = {"suppressed": [], "repeats": [], "coverage": coverage, "groups": []}
        rest: dict[str, Any] = {"rank": None, "arrived_last": 0, "ops": {}, "waited_for": {}}
        return {**dict.fromkeys(counts, 0), **rest, **lists}
    totals: dict[str, Any] = json.loads(job.stats())
    for part in (totals, *totals["groups"]):
        part["waited_for"] = {int(rank): time for rank, time in part["waited_for"].items()}
    return totals


def save_trace(folder: str | os.PathLike[str] | None = None) -> "Path":
    """Write this rank's recent calls to `folder`, else the report folder, else the current one."""
    from pathlib import Path

    if (job := _latest_job()) is None:
        return Path(os.devnull)
    saved = job.save_trace(None if folder is None else os.fsencode(folder))
    return Path(os.fsdecode(saved))


def _latest_job() -> Any:
    """None for a job that is neither enforced nor checked."""
    if not _native.is_usable():
        return None
    from checked_nccl._torch.groups import groups

    job = groups.running_job() or groups.world.job or groups.world.side_job
    if job is None and _policy.enforced():
        raise RuntimeError("checked_nccl: this process has made no checked group")
    return job


def __getattr__(name: str) -> object:
    if name in ("CollectiveError", "StartupError"):
        from checked_nccl._torch.base import errors

        return getattr(errors, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
