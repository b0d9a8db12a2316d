"""Loads the compiled module, once it is known to fit the torch that is running."""

import functools
import os
import sys
import sysconfig
import threading
from pathlib import Path

from checked_nccl import _policy

_REBUILD = (
    "Build it again for this torch: run `pip install --force-reinstall --no-deps --no-cache-dir .` "
    "in a checkout of checked_nccl, or install the wheel for this torch."
)


def is_usable() -> bool:
    """As `load`, but False in place of an error if the job is not enforced."""
    try:
        load()
    except Exception:
        if _policy.enforced():
            raise
        return False
    return True


@functools.cache
def load() -> None:
    """Call this before importing `_C`."""
    import torch

    here = Path(__file__).parents[2]
    try:
        built_for, _, commit = (here / "built_for.txt").read_text().strip().partition("\n")
    except OSError as error:
        raise ImportError(f"checked_nccl in {here} has not been built. {_REBUILD}") from error
    # The part after "+" names the accelerator, which the module does not link against.
    if built_for.partition("+")[0] != torch.__version__.partition("+")[0]:
        raise ImportError(
            f"checked_nccl was built for torch {built_for}, but torch {torch.__version__} is "
            f"installed. {_REBUILD}"
        )
    if commit != torch.version.git_version:  # NVIDIA's images have several under one version.
        raise ImportError(
            f"checked_nccl was built for torch {built_for} at commit {commit}, but the installed "
            f"one is of {torch.version.git_version}. {_REBUILD}"
        )
    try:
        from checked_nccl import _C
    except ImportError as error:
        raise ImportError(f"checked_nccl cannot be loaded: {error}. {_REBUILD}") from error
    # On a free-threaded Python that import has turned the GIL on, unless that is forbidden.
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise ImportError("checked_nccl needs the GIL. Run without PYTHON_GIL=0 and -X gil=0.")

    from checked_nccl import _findings, _leaving, _stacks
    from checked_nccl._torch.base import errors

    _C.log_through(_findings.log)
    _C.configure(
        [f"{Path(torch.__file__).parent}{os.sep}", f"{here}{os.sep}"],
        sysconfig.get_path("stdlib") + os.sep,
        sysconfig.get_path("scripts") + os.sep,
        threading.main_thread().ident or 0,
        error_type=errors.CollectiveError,
        current_exception=_leaving.current_exception,
        threads=_stacks.threads,
        thread_name=_stacks.thread_name,
    )
