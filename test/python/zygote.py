"""The fork server of `jobs.py`.

A rank runs its script as `__main__` and ends as any Python program does, through `atexit`. With
QUICK_EXIT it then skips the destructors of torch's libraries, which take most of its time.
"""

import ctypes
import os
import runpy
import sys

sys.modules["triton"] = None  # It would report the objects that `gc.freeze` keeps as leaks.

import pytest  # noqa: E402, F401
import torch._dynamo  # noqa: E402
import torch.distributed.fsdp  # noqa: E402, F401

from checked_nccl.testing.forks import serve  # noqa: E402

sys.argv = [serve()]
if os.getenv("QUICK_EXIT"):
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
runpy.run_path(sys.argv[0], run_name="__main__")
