"""Follows GradScalers, so that the overflows which they provoke on purpose are no faults."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from checked_nccl import _C

_in_step: dict[int, "weakref.ref[Any]"] = {}
"""The scalers that have scaled a loss, and not been updated since."""


def _end_step(key: int) -> None:
    _in_step.pop(key, None)
    _C.set_loss_is_scaled(bool(_in_step))


def scale(original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and scaler.is_enabled():
        key = id(scaler)
        _in_step[key] = weakref.ref(scaler, lambda _: _end_step(key))
        _C.set_loss_is_scaled(True)
    return original(scaler, *args, **kwargs)


def update(original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(scaler, *args, **kwargs)
    finally:
        if not torch.compiler.is_compiling():
            _end_step(id(scaler))
