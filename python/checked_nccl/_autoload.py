"""The entry points that torch calls. They do not load the compiled module."""

import contextlib
import os
import sys
from typing import NoReturn

from checked_nccl import _policy

_OFF = ("", "0", "false", "off", "no")


def register_default() -> None:
    from checked_nccl import register

    register("checked_nccl", cpu="gloo", cuda="nccl")


def on_import() -> None:
    """Run at the end of ``import torch``, which any exception here would break."""
    # A value that is not valid is reported when the first group is made.
    wanted = os.environ.get("CHECKED_NCCL", "").strip().lower() not in _OFF
    try:
        import torch.distributed

        from checked_nccl._torch.base import patches

        if torch.distributed.is_available():
            register_default()
            if wanted:
                patches.apply("CHECKED_NCCL=1")
    except Exception as error:
        why = f"checked_nccl could not register itself: {error}"
        if not _policy.enforced():
            why, wanted = f"checked_nccl: warning: this job is not checked: {why}", False
        if any(name.startswith("CHECKED_NCCL") for name in os.environ):
            with contextlib.suppress(Exception):  # A warning could be ignored, or be raised.
                sys.stderr.write(f"{why}\n")
        if wanted:
            _refuse_jobs(why)


def _refuse_jobs(why: str) -> None:
    """Rather than let a job run unchecked. The table of patches may be the part that is broken."""

    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise RuntimeError(f"{why}. Unset CHECKED_NCCL to run unchecked.")

    for name in ("", ".distributed_c10d", ".device_mesh"):
        if module := sys.modules.get(f"torch.distributed{name}"):
            vars(module)["init_process_group"] = refuse
