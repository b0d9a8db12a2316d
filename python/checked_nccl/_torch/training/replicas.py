"""Finds the parameters of which several ranks should hold the same copy."""

import abc
import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from checked_nccl import _C
from checked_nccl._torch.groups import groups

Replica = tuple[str, torch.Tensor, int, int]
"""A name, a tensor, its place in the model, and what has become of it since DDP wrapped that."""
WRAPPED, ADDED, UNFROZEN = range(3)

_under_ddp: "weakref.WeakValueDictionary[int, UnderDdp]" = weakref.WeakValueDictionary()
_roots: "weakref.WeakValueDictionary[int, torch.nn.Module]" = weakref.WeakValueDictionary()
"""The outermost modules of the DTensors that have been looked for."""


class Replicated(abc.ABC):
    """A model, or a part of one, and the group that it is replicated over."""

    forwards: int | None = None
    in_backward = False

    def __init__(self, backend: Any, subject: str, tensors: Sequence[torch.Tensor]) -> None:
        shapes = str([(tensor.dtype, tensor.numel()) for tensor in tensors])
        self.watch = _C.ReplicaWatch(backend, subject, shapes, isinstance(self, UnderDdp))

    @abc.abstractmethod
    def holds_any(self, ids: set[int]) -> bool: ...

    @abc.abstractmethod
    def replicas(self, trained: set[int]) -> list[Replica]:
        """`trained` has the ids of its optimizers' parameters."""

    def is_local(self) -> bool:
        """Whether the step that was just made used this rank's own gradients on purpose."""
        return False


def ddp_parameters(ddp: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in ddp.module.named_parameters():
        # The reducer knows the outermost module's own parameters with a dot in front.
        listed = name in ddp.parameters_to_ignore or f".{name}" in ddp.parameters_to_ignore
        if not listed and not getattr(tensor, "_ddp_ignored", False):
            yield name, tensor


class UnderDdp(Replicated):
    made = 0

    @staticmethod
    def living() -> "list[UnderDdp]":
        return [model for ref in _under_ddp.valuerefs() if (model := ref()) is not None]

    def __init__(self, ddp: Any, backend: Any, name: str) -> None:
        super().__init__(backend, f"DDP model {name}", ddp._module_parameters)
        self.ddp = weakref.ref(ddp)
        # A compiled reducer runs the model with none of the wrapper's hooks.
        self.forwards = None if getattr(ddp, "_use_python_reducer", False) else 0
        self.in_no_sync = False
        self.frozen = {id(tensor) for tensor in ddp._module_parameters if not tensor.requires_grad}
        _under_ddp[id(self)] = self
        UnderDdp.made += 1

    def note_forward(self, *, in_no_sync: bool) -> None:
        self.in_no_sync, self.in_backward = in_no_sync, False
        self.forwards = None if self.forwards is None else self.forwards + 1

    def begin_pass(self) -> None:
        self.in_backward = True
        self.watch.begin_pass()

    def end_pass(self, look: Callable[[], tuple[list[Replica], dict[str, str]]]) -> None:
        self.in_backward = False
        self.watch.end_pass(not self.in_no_sync, bool(self._hooks()), look)

    def holds_any(self, ids: set[int]) -> bool:
        ddp = self.ddp()
        return ddp is not None and any(id(tensor) in ids for _, tensor in ddp_parameters(ddp))

    def replicas(self, trained: set[int]) -> list[Replica]:
        if (ddp := self.ddp()) is None:
            return []
        places = {id(tensor): place for place, tensor in enumerate(ddp._module_parameters)}
        found = []
        for name, tensor in ddp_parameters(ddp):
            learns = tensor.requires_grad and id(tensor) in trained
            if id(tensor) in places:
                standing = UNFROZEN if learns and id(tensor) in self.frozen else WRAPPED
                found.append((name, tensor, places[id(tensor)], standing))
            elif learns:  # Any other may be one rank's own.
                found.append((name, tensor, 0, ADDED))
        return found

    def _hooks(self) -> list[str]:
        return [getattr(hook, "__name__", "") for hook, _ in getattr(self.ddp(), "_comm_hooks", ())]

    def is_local(self) -> bool:
        ddp = self.ddp()
        if ddp is None or self.in_no_sync or not ddp.require_backward_grad_sync:
            return True
        return bool(ddp._join_config.enable) or "post_localSGD_hook" in self._hooks()


class OnMesh(Replicated):
    def __init__(self, backend: Any, subject: str, named: list[tuple[str, Any]]) -> None:
        super().__init__(backend, subject, [tensor for _, tensor in named])
        self.named = named

    def holds_any(self, ids: set[int]) -> bool:
        return any(id(tensor) in ids for _, tensor in self.named)

    def replicas(self, trained: set[int]) -> list[Replica]:
        return [(name, own._local_tensor, i, WRAPPED) for i, (name, own) in enumerate(self.named)]


def is_dtensor(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def by_replicating_group(tensors: Sequence[Any]) -> dict[dist.ProcessGroup, list[int]]:
    """The places of the DTensors that each dimension of a mesh replicates."""
    places: dict[dist.ProcessGroup, list[int]] = {}
    for place, tensor in enumerate(tensors):
        if not is_dtensor(tensor) or any(each.is_partial() for each in tensor.placements):
            continue
        mesh = tensor.device_mesh
        for dim, placement in enumerate(tensor.placements):
            if placement.is_replicate() and mesh.size(dim) > 1 and mesh.get_coordinate():
                with contextlib.suppress(RuntimeError, AssertionError):  # It has no groups.
                    places.setdefault(mesh.get_group(dim), []).append(place)
    return places


def _owner_among(
    modules: Iterable[torch.nn.Module], tensor: torch.Tensor
) -> torch.nn.Module | None:
    for module in modules:
        with contextlib.suppress(Exception):  # It is anybody's, and may refuse.
            if any(own is tensor for own in module.parameters()):
                return module
    return None


def _root_of(tensor: torch.Tensor) -> torch.nn.Module | None:
    """A parameter does not know its module, so the first of a model is sought among all objects."""
    if (root := _owner_among(_roots.values(), tensor)) is None:
        modules = [m for m in gc.get_objects() if issubclass(type(m), torch.nn.Module)]
        inner = {id(child) for m in modules for child in vars(m).get("_modules", {}).values()}
        root = _owner_among((module for module in modules if id(module) not in inner), tensor)
    if root is not None:
        _roots[id(root)] = root
    return root


def _names_around(tensor: torch.Tensor) -> tuple[str, dict[int, str]]:
    """What to call the tensor's model, and that model's parameters by their ids."""
    if (root := _root_of(tensor)) is None:
        return "a DTensor model", {}
    kind = type(root).__name__.removeprefix("FSDP")
    return f"DTensor model {kind}", {id(own): name for name, own in root.named_parameters()}


def on_meshes(tensors: list[Any]) -> list[OnMesh]:
    """For the parameters of one optimizer."""
    models = []
    for group, places in by_replicating_group(tensors).items():
        first = tensors[places[0]]
        backend = groups.checked_backend(group, torch.device(first.device_mesh.device_type))
        if backend is not None and backend.channel.job.compares_replicas():
            subject, names = _names_around(first)
            named = [
                (names.get(id(tensors[i]), f"the optimizer's parameter {i}"), tensors[i])
                for i in places
            ]
            models.append(OnMesh(backend, subject, named))
    return models
