"""Groups for a job that is not enforced, and in which the checker cannot be used."""

import contextlib
import os
from typing import Any

import torch
import torch.distributed as dist

from checked_nccl import _findings, _policy
from checked_nccl._torch.base import native, patches
from checked_nccl._torch.base.frames import Given
from checked_nccl._torch.groups import inner as _inner


def _opt_out_key(store: dist.Store, index: str) -> str:
    """Ranks whose checker works look for it, and so do not wait. new_group.cpp makes the same."""
    stem = f"checked_nccl/unchecked/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    return f"{stem}/{store.add(f'{stem}/tries/{index}', 1)}"


def _obstacle(occasions: list[patches.Occasion]) -> str:
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        return "the checker would take the place of TORCH_DISTRIBUTED_DEBUG=DETAIL."
    try:
        native.load()
        for occasion in occasions:
            patches.apply(occasion)
    except Exception as error:
        return str(error)
    return ""


def must_be(given: Given, store: dist.Store, *occasions: patches.Occasion) -> bool:
    """Whether this group has to go unchecked. One rank of a world says why."""
    if given["group_desc"] == "default_pg":
        _policy.read_for_job()
    if _policy.enforced() or not (why := _obstacle([*occasions, "checked group"])):
        return False
    rank = first = str(given["group_rank"])
    with contextlib.suppress(Exception):  # A store written in Python may lack this.
        first = store.compare_set(_opt_out_key(store, rank), "", rank).decode()
    if first == rank and not given["global_ranks_in_group"]:
        _findings.warn_unchecked(why)
    return True


class NewGroup:
    """Stands in for that of `groups`."""

    job = None

    def making(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def make(self, backend: str, common: Any, options: Any, split_from: Any) -> Any:
        return _inner.make(backend, common, options, split_from)

    def wrap(self, _device: str, inner: Any) -> Any:
        return inner

    def attach(self, group: dist.ProcessGroup, device: torch.device, kind: Any, inner: Any) -> None:
        group._register_backend(device, kind, inner)
