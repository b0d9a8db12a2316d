"""The fork server of the pytest plugin, and what each rank does."""

import ast
import atexit
import contextlib
import faulthandler
import functools
import importlib.machinery
import importlib.util
import os
import signal
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from types import CodeType, ModuleType

import pytest
import torch
import torch._dynamo  # Any optimizer imports it, which would take each rank a second or two.
import torch.distributed as dist
from _pytest.assertion.rewrite import rewrite_asserts

import checked_nccl
from checked_nccl import _autoload
from checked_nccl._torch.base import native
from checked_nccl.testing import expectation, forks
from checked_nccl.testing.task import Result, Task, load, parameters, save, unpack


class _TestFailedError(Exception):
    pass


class _RewritingLoader(importlib.machinery.SourceFileLoader):
    """Gives `assert` the messages that it has under pytest."""

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)


def _import(task: Task) -> ModuleType:
    sys.path[:] = task.search_path
    module = sys.modules.get(task.module)
    if module is not None and module.__file__ == task.file:
        return module
    loader = _RewritingLoader(task.module, task.file) if task.rewrite_asserts else None
    spec = importlib.util.spec_from_file_location(task.module, task.file, loader=loader)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[task.module] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[task.module]
        raise
    return module


def _prepare(folder: str) -> None:
    """Import in the server what every rank would. If that fails, the ranks will say why."""
    with contextlib.suppress(BaseException):
        native.load()
        _import(load(Path(folder, "task")))


def _bound_test(task: Task) -> Callable[[], object]:
    module = _import(task)
    *classes, name = task.function.split("::")
    owner = functools.reduce(getattr, classes, module)
    known = list(parameters(getattr(owner, name), owner, module))
    instance, arguments = unpack(task.arguments, known)
    return functools.partial(getattr(instance if classes else module, name), **arguments)


def _describe(error: BaseException, task: Task, result: Result) -> None:
    if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
        result.outcome = "skipped" if isinstance(error, pytest.skip.Exception) else "xfailed"
        result.text = error.msg or ""
        return
    result.outcome = "failed"
    if isinstance(error, checked_nccl.CollectiveError):
        result.report = str(error)
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    info = pytest.ExceptionInfo.from_exception(error.with_traceback(frames))
    shown = info.getrepr(
        showlocals=task.show_locals, style=task.traceback_style, truncate_locals=True
    )
    result.summary, result.text = info.exconly(tryshort=True).partition("\n")[0], str(shown)


def _leave_group() -> None:
    with contextlib.suppress(checked_nccl.CollectiveError):  # Its file is judged with the rest.
        if dist.is_initialized():
            dist.destroy_process_group()


def _run(folder: Path) -> None:
    task: Task = load(folder / "task")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    result = Result()
    tell = functools.partial(save, folder / f"result{rank}", result)
    expectation.listeners += [result.expectations.append, lambda _: tell()]
    stacks = os.open(folder / f"stack{rank}", os.O_WRONLY | os.O_CREAT, 0o666)
    faulthandler.register(signal.SIGUSR1, stacks)
    faulthandler.enable()
    _autoload.on_import()  # CHECKED_NCCL was not set when the server imported torch.
    try:
        test = _bound_test(task)
        if torch.cuda.is_available():
            torch.cuda.set_device(rank % torch.cuda.device_count())
        if task.backend is not None:
            wait = timedelta(seconds=task.timeout_s)
            dist.init_process_group(task.backend, (folder / "store").as_uri(), wait, size, rank)
        test()
        _leave_group()
        result.outcome = "passed"
        tell()
    except BaseException as error:
        _describe(error, task, result)
        tell()
        _leave_group()  # Since this block raises again, the other ranks are told the exception.
        raise _TestFailedError from error


def main() -> None:
    folder = Path(forks.serve(_prepare))
    status = 0
    try:
        with contextlib.suppress(_TestFailedError):
            _run(folder)
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        # Taking torch's modules apart would cost more than most tests do.
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    main()
