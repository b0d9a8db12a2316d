"""The `with` blocks of `label`, `unchecked` and `check_values`. torch.compile traces this."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from checked_nccl._torch.base import native

Values = tuple[bool, bool, bool, int]
"""`finite`, `result`, `untouched` and `every`."""


@contextmanager
def block(
    label: str | None = None,
    unchecked: bool = False,
    values: Values | None = None,
    parameters: Sequence[tuple[str, Any]] = (),
) -> Iterator[None]:
    import torch

    if torch.compiler.is_dynamo_compiling():
        from checked_nccl._torch.base import compiled_blocks

        numbers = [int(value) for value in values or ()]
        token = compiled_blocks.enter(torch.empty(0, device="cpu"), label, unchecked, numbers)
        try:
            yield
        finally:
            compiled_blocks.leave(token)
        return
    if not native.is_usable():
        yield
        return
    from checked_nccl import _C

    own = _C.Block(label, unchecked, values, parameters)
    own.enter()
    try:
        yield
    finally:
        own.leave()
