"""Whether the job is enforced. If not, no failure of the checker may reach the program."""

import functools
import os
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


_of_job: bool | None = None


def mode() -> str:
    """The value of CHECKED_NCCL that checks every group, and enforces as it is set to."""
    return "observe" if os.environ.get("CHECKED_NCCL", "").strip().lower() == "observe" else "1"


def read_for_job() -> bool:
    """Returns `enforced()`, which a job keeps whatever the program sets for its children."""
    global _of_job
    _of_job = mode() == "1"
    return _of_job


def enforced() -> bool:
    return mode() == "1" if _of_job is None else _of_job


def shielded(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result | None]:
    """For a hook of ours in the program's path. If that raises, the job goes on unchecked."""

    @functools.wraps(function)
    def shield(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if enforced():
                raise
            why = f"{function.__qualname__} raised {type(error).__name__}: {error}"
            sys.modules["checked_nccl._C"].give_up(why.partition("\n")[0])
            return None

    return shield
