"""CHECKED_NCCL=observe, under which no failure of the checker may reach the program."""

import functools
import os
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def is_on() -> bool:
    return os.environ.get("CHECKED_NCCL", "").strip().lower() == "observe"


def shielded(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result | None]:
    """For a hook of ours in the program's path. If that raises, the job goes on unchecked."""

    @functools.wraps(function)
    def shield(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if not is_on():
                raise
            why = f"{function.__qualname__} raised {type(error).__name__}: {error}"
            sys.modules["checked_nccl._C"].give_up(why.partition("\n")[0])
            return None

    return shield
