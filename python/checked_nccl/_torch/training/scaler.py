"""Follows GradScalers, so that the overflows which they provoke on purpose are no faults."""

import weakref
from typing import Any

import torch

from checked_nccl import _C
from checked_nccl._torch.base.patches import Original, wrap

_in_step: dict[int, "weakref.ref[Any]"] = {}
"""The scalers that have scaled a loss, and not been updated since."""


def _end_step(key: int) -> None:
    _in_step.pop(key, None)
    _C.set_loss_is_scaled(bool(_in_step))


def scale(original: Original, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and scaler.is_enabled():
        key = id(scaler)
        _in_step[key] = weakref.ref(scaler, lambda _: _end_step(key))
        _C.set_loss_is_scaled(True)
    return original(scaler, *args, **kwargs)


def update(original: Original, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(scaler, *args, **kwargs)
    finally:
        if not torch.compiler.is_compiling():
            _end_step(id(scaler))


def watch_subclasses(base: Any) -> None:
    """FSDP's and Megatron's scalers replace these methods without calling the base class's."""
    own_hook = vars(base).get("__init_subclass__")

    def watch(kind: Any) -> None:
        for around in (scale, update):
            if around.__name__ in vars(kind):
                wrap(kind, around.__name__, around)
        for subclass in kind.__subclasses__():
            watch(subclass)

    def hook(kind: Any, /, **keywords: Any) -> None:
        outer = own_hook.__get__(None, kind) if own_hook else super(base, kind).__init_subclass__
        outer(**keywords)
        watch(kind)

    for existing in base.__subclasses__():
        watch(existing)
    base.__init_subclass__ = classmethod(hook)
