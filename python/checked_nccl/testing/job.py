"""Runs one test's ranks, from the pytest process."""

import contextlib
import inspect
import math
import os
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import pytest

from checked_nccl._reports.following import SEVERITIES, NewReports
from checked_nccl._reports.wording import printable_lines
from checked_nccl.testing import FAIL_ON, MARKER, task
from checked_nccl.testing.forks import ForkServer, ServerGoneError, kill_rank, reserved_port
from checked_nccl.testing.outcome import Rank, expectations, failure, late

_GRACE_S = 2
"""How long the other ranks get to end by themselves, once one has failed."""
_IMPORT_S = 300
_DEFAULTS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
    # Otherwise `torch.cuda.is_available()` in a test module would start CUDA before the fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


def _fail(text: str) -> NoReturn:
    raise pytest.fail.Exception(printable_lines(text), pytrace=False) from None


@dataclass
class Options:
    count: int
    backend: str | None = "checked_nccl"
    timeout: float = 60
    env: Mapping[str, str] = field(default_factory=dict)
    fail_on: str = "error"

    @staticmethod
    def of(item: pytest.Function, marker: pytest.Mark) -> "Options":
        counts = marker.args
        if len(counts) > 1 and MARKER in getattr(getattr(item, "callspec", None), "params", ()):
            counts = (item.callspec.params[MARKER],)
        if len(counts) != 1 or type(counts[0]) is not int or counts[0] < 1:
            _fail(f"{MARKER} needs a number of ranks, as in {MARKER}(2), not {marker.args}")
        if unknown := set(marker.kwargs) - {"backend", "timeout", "env", "fail_on"}:
            names = ", ".join(sorted(unknown))
            _fail(f"{MARKER} takes backend, timeout, env and fail_on, not {names}")
        options = Options(counts[0], **marker.kwargs)
        if not isinstance(options.timeout, int | float) or not 0 < options.timeout < math.inf:
            _fail(f"{MARKER}: timeout is a number of seconds above 0, not {options.timeout!r}")
        if not isinstance(options.env, Mapping):
            _fail(f"{MARKER}: env is a dict of environment variables, not {options.env!r}")
        usual = item.config.getoption(FAIL_ON) or item.config.getini(FAIL_ON)
        given = marker.kwargs.get("fail_on", usual)
        options.fail_on = str(given).strip().lower()
        if options.fail_on not in SEVERITIES:
            _fail(f"{MARKER}: fail_on is {' or '.join(SEVERITIES)}, not {given!r}")
        return options

    @property
    def limit_s(self) -> float:
        """For the whole test. A call that hangs must have time to get its report."""
        return 2 * self.timeout + 10


def _environment() -> dict[str, str]:
    # OpenMP's threads do not survive a fork.
    return _DEFAULTS | dict(os.environ) | {"OMP_NUM_THREADS": "1"}


def start_server() -> ForkServer:
    env = _environment()
    env.pop("CHECKED_NCCL", None)  # Each test decides.
    return ForkServer(["-m", "checked_nccl.testing.rank"], env)


def _task(item: pytest.Function, options: Options) -> task.Task:
    function = inspect.unwrap(item.function)
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        _fail(f"{MARKER} cannot run an async function. Call asyncio.run() in a plain one")
    owner = item.cls or item.module
    known = list(task.parameters(getattr(owner, item.originalname), owner, item.module))
    arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
    for name, value in {**arguments, "self": item.instance}.items():
        if isinstance(value, pytest.MonkeyPatch):
            arguments[name] = value = pytest.MonkeyPatch()
        try:
            task.pack(value, known)
        except Exception as error:
            _fail(
                f"{MARKER} cannot send {name!r} to the ranks, as it cannot be pickled: {error}. "
                "Make it inside the test."
            )
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    style = item.config.getoption("tbstyle")
    return task.Task(
        module=item.module.__name__,
        file=item.module.__file__,
        search_path=[os.path.abspath(entry) for entry in sys.path],
        function="::".join([*classes, item.originalname]),
        arguments=task.pack((item.instance, arguments), known),
        backend=options.backend,
        timeout_s=options.timeout,
        rewrite_asserts=item.config.getoption("assertmode") == "rewrite",
        traceback_style=style if style in ("long", "native") else "short",
        show_locals=item.config.getoption("showlocals"),
    )


class _Job:
    def __init__(self, server: ForkServer, options: Options, folder: Path) -> None:
        self.server, self.options, self.folder = server, options, folder
        self.found = NewReports(folder / "reports", options.fail_on)
        self.keep_in = ""
        self.ranks: list[Rank] = []

    def start(self, port: int) -> None:
        size = str(self.options.count)
        env = _environment() | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": size,
            "CHECKED_NCCL_TIMEOUT_S": str(self.options.timeout),
        }
        if self.options.backend != "checked_nccl":
            env.setdefault("CHECKED_NCCL", "1")
        env |= {name: str(value) for name, value in self.options.env.items()}
        self.keep_in = env.get("CHECKED_NCCL_REPORT_DIR", "").strip()
        env["CHECKED_NCCL_REPORT_DIR"] = str(self.found.folder)
        for number in range(self.options.count):
            own = env | dict.fromkeys(["RANK", "LOCAL_RANK"], str(number))
            pid = self.server.fork(own, Path.cwd(), self.folder / f"log{number}", str(self.folder))
            self.ranks.append(Rank(number, pid))

    def running(self) -> list[Rank]:
        for rank in self.ranks:
            if rank.status is None:
                rank.status = self.server.poll(rank.pid)
                with contextlib.suppress(FileNotFoundError):
                    rank.result = task.load(self.folder / f"result{rank.number}")
                if rank.status is not None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(rank.pid, signal.SIGKILL)  # What it has left running.
        return [rank for rank in self.ranks if rank.status is None]

    def wait(self) -> None:
        deadline = time.monotonic() + self.options.limit_s
        while (running := self.running()) and time.monotonic() < deadline:
            self.found.look()
            if all(rank.number in late(self.found) for rank in running):
                break
            if any(rank.gave_up for rank in self.ranks if not rank.excused(self.ranks)):
                deadline = min(deadline, time.monotonic() + _GRACE_S)
            time.sleep(0.005)
        for rank in running:
            rank.stopped = True
            os.kill(rank.pid, signal.SIGUSR1)
        time.sleep(0.2 if running else 0)  # They write their stacks.
        self.found.look()  # Ending the ranks can cause more reports, which mean nothing.

    def end(self) -> None:
        for rank in self.ranks:
            if rank.status is None:
                kill_rank(rank.pid)
        deadline = time.monotonic() + 10
        while self.server.running and self.running() and time.monotonic() < deadline:
            time.sleep(0.005)

    def collect(self) -> None:
        """Print the ranks' output for pytest to capture, and keep their files if asked to."""
        for rank in self.ranks:
            rank.stack = self._text(f"stack{rank.number}")
            log = self._text(f"log{rank.number}")
            self.found.overhear(log.encode())
            for line in log.splitlines():
                if not line.startswith("checked_nccl: checking is on"):
                    print(f"[rank {rank.number}] {line}")
        if self.keep_in and any(self.found.folder.glob("*")):
            shutil.copytree(self.found.folder, self.keep_in, dirs_exist_ok=True)

    def _text(self, name: str) -> str:
        path = self.folder / name
        return path.read_text(errors="replace") if path.exists() else ""


def run(item: pytest.Function, options: Options, server: ForkServer) -> None:
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory(prefix="checked-nccl-") as name, reserved_port() as port:
        job = _Job(server, options, Path(name))
        task.save(job.folder / "task", _task(item, options))
        try:
            server.prepare(name, _IMPORT_S)
            with job.found.sealed():
                job.start(port)
                job.wait()
        except ServerGoneError as error:
            _fail(f"{MARKER}: {error}")
        finally:
            job.end()
            job.collect()

    if text := failure(job.ranks, job.found, options.limit_s):
        _fail(text)
    for rank in job.ranks:
        if rank.result.outcome == "skipped":
            raise pytest.skip.Exception(rank.result.text, _use_item_location=True)
        if rank.result.outcome == "xfailed":
            pytest.xfail(rank.result.text)
    expected = expectations(job.ranks)
    for report in job.found.reports:
        if not any(expectation.met_by(vars(report)) for expectation in expected):
            file, line, _ = item.reportinfo()
            warnings.warn_explicit(report.text, UserWarning, str(file), (line or 0) + 1)
