"""Two ops that stand for the ends of a block in a compiled graph, and enter and leave it there."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch._higher_order_ops import effects

from checked_nccl._torch import native

_open: dict[int, Callable[[], object]] = {}
"""What leaves each block, by the address of its token."""


def _enter(
    _: torch.Tensor, label: str | None, unchecked: bool, values: Sequence[int]
) -> torch.Tensor:
    native.load()
    from checked_nccl import _C

    chosen = (bool(values[0]), bool(values[1]), bool(values[2]), values[3]) if values else None
    own = _C.Block(label, unchecked, chosen, ())
    own.enter()
    token = torch.empty(1, device="cpu")
    address = token.data_ptr()

    def end() -> None:
        del _open[address]
        own.leave()

    # If the graph raises before its other op, the block ends as the graph's tensors are dropped.
    _open[address] = weakref.finalize(token.untyped_storage(), end)
    return token


def _leave(token: torch.Tensor) -> None:
    if end := _open.get(token.data_ptr()):
        end()


_library = torch.library.Library("checked_nccl", "FRAGMENT")
_library.define("enter(Tensor anchor, str? label, bool unchecked, SymInt[] values) -> Tensor")
_library.define("leave(Tensor token) -> ()")
_library.impl("enter", _enter, "CompositeExplicitAutograd")
_library.impl("leave", _leave, "CompositeExplicitAutograd")
torch.library.register_fake("checked_nccl::enter", lambda anchor, *_: anchor.new_empty(1))
torch.library.register_fake("checked_nccl::leave", lambda _: None)

enter, leave = torch.ops.checked_nccl.enter.default, torch.ops.checked_nccl.leave.default
for op in (enter, leave):
    effects._register_effectful_op(op, effects._EffectType.ORDERED)
