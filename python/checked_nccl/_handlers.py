"""Tells an exception that the program has handled from one that is still on its way out.

`sys.exc_info` is the same in an `except` block that goes on normally, in one that raises again, and
in a `finally` block. So this reads what is left of the block.
"""

import dis
import sys
import traceback
from collections.abc import Sequence

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ALWAYS_JUMP = {"JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_EXITS = ("exit", "_exit", "quit")


def _exits_in_failure(rest: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions begin a call such as `sys.exit(1)`."""
    if not rest[0].opname.startswith("LOAD_") or rest[0].argval not in _EXITS:
        return False
    status = next(step for step in rest[1:] if step.opname != "PUSH_NULL")
    return rest[0].opname != "LOAD_CONST" and "CALL" not in status.opname and bool(status.argval)


def is_handled(error: BaseException) -> bool:
    """Whether the calling thread is in a handler that can end, and never passes `error` on."""
    frame = error.__traceback__.tb_frame if error.__traceback__ else None
    if frame is None or all(own is not frame for own, _ in traceback.walk_stack(sys._getframe())):
        return False
    steps = list(dis.get_instructions(frame.f_code))
    places = {step.offset: place for place, step in enumerate(steps)}
    due = [max(place for offset, place in places.items() if offset <= frame.f_lasti)]
    seen, ends = set(), False
    while due:
        if (place := due.pop()) in seen or place == len(steps):
            continue
        seen.add(place)
        step = steps[place]
        raises_again = step.opname == "RERAISE" or (step.opname, step.arg) == ("RAISE_VARARGS", 0)
        if raises_again or _exits_in_failure(steps[place : place + 3]):
            return False
        if step.opname == "POP_EXCEPT":
            ends = True
        elif step.opname != "RAISE_VARARGS":
            due += [places[step.argval]] if step.opcode in _JUMPS else []
            due += [place + 1] if step.opname not in _ALWAYS_JUMP else []
    return ends
