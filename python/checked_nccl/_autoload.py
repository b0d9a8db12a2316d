"""The entry points that torch calls. They do not load the compiled module."""

import os
import warnings

_OFF = ("", "0", "false", "off", "no")


def register_default() -> None:
    from checked_nccl import register

    register("checked_nccl", cpu="gloo", cuda="nccl")


def on_import() -> None:
    """Run at the end of ``import torch``, which any exception here would break."""
    try:
        import torch.distributed

        if not torch.distributed.is_available():
            return
        register_default()
        # A value that is not valid is reported when the first group is made.
        if os.environ.get("CHECKED_NCCL", "").strip().lower() not in _OFF:
            from checked_nccl._torch import patches

            patches.check_builtin_groups()
    except Exception as error:
        if any(name.startswith("CHECKED_NCCL") for name in os.environ):
            warnings.warn(f"checked_nccl could not register itself: {error!r}", stacklevel=1)
