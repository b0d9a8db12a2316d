"""Makes inner backends as torch itself would."""

import copy
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_BUILT_IN = ("gloo", "nccl", "ucc", "mpi")
_NEW_NCCL = ("_create_nccl2_process_group", "_create_nccl_lazy_process_group")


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


def eager_gpu(
    name: str, device_id: torch.device | None, options: Any, rank: int
) -> torch.device | None:
    """The GPU on which this backend will connect as it is made, if it will."""
    if (
        not name.startswith("nccl")
        or not usable("cuda", "nccl")
        or getattr(options, "lazy_init", False)
    ):
        return None
    if device_id is not None:
        return device_id
    # The new backend does from torch 2.15, and picks the GPU by this rule.
    creator = getattr(_plugin(name), "creator_fn", None)
    if getattr(creator, "__name__", "") not in _NEW_NCCL or not hasattr(c10d, "_nccl2_device"):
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


def can_connect_late() -> bool:
    return dist.is_nccl_available() and hasattr(dist.ProcessGroupNCCL.Options, "lazy_init")


def make_unconnected(name: str, common: Any, options: Any) -> Any:
    """The new NCCL backend, which `allow_connecting` must follow once it is in its group."""
    options = copy.copy(options) if options else dist.ProcessGroupNCCL.Options()
    options.lazy_init = True
    # It connects on a spare thread, which the program's waits on the same client would block.
    common.store = common.store.clone()
    made = make(name, common, options, None)
    common.process_group.bound_device_id = None  # torch would make tensors and subgroups there.
    return made


def allow_connecting(made: Any) -> None:
    """From now on `eager_connect_single_device` connects it, as would putting it into a group."""
    made.options.lazy_init = False


def _new_gloo_options() -> Any:
    return dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]


def make_gloo_at(address: str, common: Any) -> Any:
    options = _new_gloo_options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout = common.timeout
    _identify(options, common)
    return dist.ProcessGroupGloo(common.store, common.group_rank, common.group_size, options)


def gloo_options(parent: Any) -> Any:
    """For a child of this Gloo backend, on the same interfaces."""
    options = _new_gloo_options()
    options._devices, options._threads = parent.options._devices, parent.options._threads
    return options


def _identify(options: Any, common: Any) -> None:
    options.global_ranks_in_group = common.global_ranks_in_group
    options.group_name = common.group_id
