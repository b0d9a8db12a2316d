"""Imports torch once, then forks a rank for each request, which saves seconds a test.

A rank runs its script as `__main__` and ends as any Python program does, through `atexit`.
"""

import gc
import json
import os
import runpy
import signal
import sys

sys.modules["triton"] = None  # It would report the objects that `gc.freeze` keeps as leaks.

import torch._dynamo  # noqa: E402
import torch.distributed.fsdp  # noqa: E402, F401


def serve():
    """Return a request in each forked child, and None in the zygote when the tests are over."""
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif (answer := os.fork()) == 0:
            return request
        print(json.dumps(answer), flush=True)
    return None


gc.freeze()
if request := serve():
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv = [request["script"]]
    runpy.run_path(request["script"], run_name="__main__")
