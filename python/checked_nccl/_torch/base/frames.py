"""What torch tells nobody, and is read from the frames of its functions."""

import pickle
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from checked_nccl._stacks import REPORT_MARK, Raised
from checked_nccl._torch.base.patches import unfit

_FRAME_LINE = re.compile(r'^  File "(.*)", line (\d+), in (.*)\n(?:    .*\n)*', re.MULTILINE)


class Given(dict[str, Any]):
    """The arguments, and perhaps the other locals, of the function that makes a group."""

    def __missing__(self, name: str) -> Any:
        raise unfit(f"its _new_process_group_helper has no variable {name!r}")


def _local(name: str, function: str, file: str) -> Any:
    """A variable of that function, if the calling thread is in it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file):
            return frame.f_locals.get(name)
    return None


def of_init_process_group(name: str) -> Any:
    return _local(name, "init_process_group", "distributed_c10d.py")


def swallowed_by_spawn() -> Callable[[], Raised | None]:
    """torch.multiprocessing.spawn swallows a child's exception, but leaves it in a file."""
    path = _local("error_file", "_wrap", "torch/multiprocessing/spawn.py")
    return lambda: _from_spawn_file(path) if path else None


def _from_spawn_file(path: str) -> Raised | None:
    try:
        with open(path, "rb") as file:
            text: str = pickle.load(file)
    except (OSError, EOFError, pickle.UnpicklingError):
        return None
    unrelated = REPORT_MARK not in text
    text = text.rpartition("Traceback (most recent call last):")[2]
    lines = list(_FRAME_LINE.finditer(text))
    frames = [(line[1], int(line[2]), line[3]) for line in reversed(lines)]
    return Raised(text[lines[-1].end() :].strip(), frames, False, unrelated) if lines else None
