"""Makes inner backends as torch itself would."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_BUILT_IN = ("gloo", "nccl", "ucc", "mpi")


def _plugin(name: str) -> Any:
    if ensure := getattr(dist.Backend, "_ensure_backend_registered", None):
        ensure(name)
    if name == "fake" and "FAKE" not in dist.Backend._plugins:
        import torch.testing._internal.distributed.fake_pg  # noqa: F401  It registers itself.
    return dist.Backend._plugins.get(name.upper())


def usable(device: str, name: str) -> bool:
    """Whether this machine can run the backend. A CUDA build lists NCCL even with no GPU."""
    if device == "cuda" and not torch.cuda.is_available():
        return False
    return name != "nccl" or dist.is_nccl_available()


def require(name: str) -> None:
    if name in _BUILT_IN and not getattr(dist, f"is_{name}_available")():
        raise RuntimeError(f"checked_nccl: this build of torch has no {name} backend")
    if name not in _BUILT_IN and _plugin(name) is None:
        raise ValueError(f"checked_nccl: there is no backend named {name!r} to check")


def eager_gpu(name: str, device_id: torch.device | None, rank: int) -> torch.device | None:
    """The GPU on which this backend will connect as it is made, if it will."""
    if not name.startswith("nccl") or not usable("cuda", "nccl"):
        return None
    if device_id is not None:
        return device_id
    # The ProcessGroupNCCL of newer versions always does, and picks the GPU by this rule.
    creator = getattr(_plugin(name), "creator_fn", None)
    if getattr(creator, "__name__", "") != "_create_nccl2_process_group":
        return None
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count())


def make(name: str, common: Any, options: Any, split_from: Any) -> Any:
    """`common` is torch's _DistributedBackendOptions, and `options` the user's pg_options."""
    basics = (common.store, common.group_rank, common.group_size)
    if plugin := _plugin(name):
        if hasattr(common, "split_from"):
            common.split_from = split_from
        if plugin.extended_api:
            made = plugin.creator_fn(common, options)
        else:
            made = plugin.creator_fn(*basics, common.timeout)
        if isinstance(made, dist.ProcessGroup):
            raise TypeError(f"checked_nccl: {name!r} makes a whole ProcessGroup, not a Backend")
        return made
    # Older versions of torch make their own backends inline, where nothing else can call it.
    torch_class = getattr(c10d, f"ProcessGroup{'Gloo' if name == 'gloo' else name.upper()}")
    if name == "mpi":
        return torch_class.create(common.global_ranks_in_group)
    if name == "nccl":
        options = options or torch_class.Options()
        options._timeout = common.timeout
        if split_from:
            options.split_from = split_from
            options.split_color = c10d._process_group_color(common.global_ranks_in_group)
        _identify(options, common)
        return torch_class(*basics, options)
    made = torch_class(*basics, timeout=common.timeout)
    if name == "gloo":
        _identify(made.options, common)
    return made


def _identify(options: Any, common: Any) -> None:
    options.global_ranks_in_group = common.global_ranks_in_group
    options.group_name = common.group_id
