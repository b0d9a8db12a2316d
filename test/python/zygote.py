"""The fork server of `jobs.py`.

A rank runs its script as `__main__` and ends as any Python program does, through `atexit`.
"""

import runpy
import sys

sys.modules["triton"] = None  # It would report the objects that `gc.freeze` keeps as leaks.

import torch._dynamo  # noqa: E402
import torch.distributed.fsdp  # noqa: E402, F401

from checked_nccl.testing.forks import serve  # noqa: E402

sys.argv = [serve()]
runpy.run_path(sys.argv[0], run_name="__main__")
