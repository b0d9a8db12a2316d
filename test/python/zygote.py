"""The fork server of `jobs.py`.

A rank runs its script as `__main__` and ends as any Python program does, through `atexit`. With
QUICK_EXIT it then skips the teardown of torch's modules and libraries, which is most of its time.
"""

import atexit
import ctypes
import os
import runpy
import sys

sys.modules["triton"] = None  # It would report the objects that `gc.freeze` keeps as leaks.

import pytest  # noqa: E402, F401
import torch._dynamo  # noqa: E402
import torch.distributed.fsdp  # noqa: E402, F401

from checked_nccl.testing.forks import serve  # noqa: E402

libc = ctypes.PyDLL(None)  # It keeps the GIL, which the destructors of thread-local data need.


class ExitWhenDropped:
    """`atexit` drops arguments, oldest first, after its handlers. The checker leaves then too."""

    def __init__(self, status):
        self.status = status

    def __del__(self):
        libc.exit(self.status)


def exit_quickly(status):
    if quick:
        atexit.register(lambda last: None, ExitWhenDropped(status))


sys.argv = [serve()]
if quick := os.getenv("QUICK_EXIT"):
    libc.on_exit(libc._exit, None)
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except Exception:
    exit_quickly(1)
    raise
exit_quickly(0)
