"""Two ops that stand for the ends of a block in a compiled graph, and enter and leave it there."""

import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch._higher_order_ops import effects
from torch._inductor import ir, lowering

from checked_nccl._torch.base import native

_open: dict[int, Callable[[], object]] = {}
"""What leaves each block, by the address of its token."""


def _runners(thread: int) -> Iterator[FrameType]:
    """torch's frames that are running a compiled function in this thread, innermost first."""
    top = sys._current_frames().get(thread)
    frames = (frame for frame, _ in traceback.walk_stack(top)) if top else ()
    return (frame for frame in frames if frame.f_code.co_name == "compile_wrapper")


def _enter(
    _: torch.Tensor, label: str | None, unchecked: bool, values: Sequence[int]
) -> torch.Tensor:
    token = torch.empty(1, device="cpu")
    if not native.is_usable():
        return token
    from checked_nccl import _C

    chosen = (bool(values[0]), bool(values[1]), bool(values[2]), values[3]) if values else None
    own = _C.Block(label, unchecked, chosen, ())
    # If the graph raises before its other op, the block ends with the frame that runs it.
    thread = threading.get_ident()
    if runner := next(_runners(thread), None):
        own.end_unless(lambda: runner in _runners(thread))
    own.enter()
    address = token.data_ptr()

    def end() -> None:
        del _open[address]
        own.leave()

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


# Inductor moves ops about, but keeps those that it takes for collectives in their order.
@lowering.register_lowering(enter, type_promotion_kind=None)
def _lower_enter(*arguments: Any) -> Any:
    token: Any = ir._CollectiveKernel.create_out_of_place(enter, *arguments)
    return ir.TensorBox.create(token)


@lowering.register_lowering(leave, type_promotion_kind=None)
def _lower_leave(token: Any) -> None:
    ir._CollectiveKernel.create_inplace(leave, token)
