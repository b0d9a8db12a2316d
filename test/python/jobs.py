"""Runs real multi-process jobs. No launcher kills survivors, so each rank has to end by itself."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import zlib
from pathlib import Path

import torch

from checked_nccl.testing.forks import ForkServer, reserved_port

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
CASES = HERE.parent / "cases"
LIMIT_S = float(os.getenv("JOB_LIMIT_S", "90"))

PRELUDE = """\
import os, signal, sys, threading, time
from datetime import timedelta
import pytest, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
import checked_nccl
from job import finish, start, wrong_result_used
"""


def turn_of(name):
    """0 or 1. CI runs a test on a torch from before 2.12 and on a later one, and gets both."""
    return (zlib.crc32(name.encode()) + (torch.__version__ < "2.12")) % 2


def clean_environment(**extra):
    kept = {k: v for k, v in os.environ.items() if not k.startswith("CHECKED_NCCL")}
    return kept | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(CASES), str(HERE)]),
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        **extra,
    }


def python(*arguments, cwd=None, limit_s=120, **env):
    """Run a new interpreter, and end whatever it started if it overruns."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=clean_environment(**env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=limit_s)[0]
        except subprocess.TimeoutExpired:
            process.terminate()  # Lets torchrun end its ranks, which are in sessions of their own.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(arguments, process.returncode, output)


def reports_in(folder):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("report*.json"))]


class Zygote(ForkServer):
    def __init__(self, **env):
        self.env = clean_environment(**env)
        super().__init__([str(HERE / "zygote.py")], self.env)


class Fresh:
    """Starts each rank in a new interpreter. A forked one has torch's slowest imports behind it."""

    def __init__(self, **env):
        self.env, self.processes = clean_environment(**env), {}

    def fork(self, env, cwd, log, task):
        command = [sys.executable, HERE / "fresh.py", task]
        with log.open("ab") as file:
            process = subprocess.Popen(
                command, env=env, cwd=cwd, stdout=file, stderr=file, start_new_session=True
            )
        self.processes[process.pid] = process
        return process.pid

    def poll(self, pid):
        return self.processes[pid].poll()


class Job:
    def __init__(self, zygote, script, ranks, folder, env, hosts=1):
        if not isinstance(script, Path):
            source, script = script, folder / "program.py"
            script.write_text(PRELUDE + textwrap.dedent(source))
        self.zygote, self.script, self.folder = zygote, script, folder
        self.cleanup = contextlib.ExitStack()
        self.codes = [None] * ranks
        common = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self.cleanup.enter_context(reserved_port())),
            "SPARE_PORT": str(self.cleanup.enter_context(reserved_port())),
            "WORLD_SIZE": str(ranks),
            "CHECKED_NCCL_REPORT_DIR": str(folder / "reports"),
        }
        self.pids = []
        for rank in range(ranks):
            own = {"RANK": str(rank), "CHECKED_NCCL_HOST_ID": f"host{rank * hosts // ranks}"}
            log = folder / f"rank{rank}.log"
            log.touch()
            self.pids.append(zygote.fork(zygote.env | common | own | env, folder, log, str(script)))

    def running(self, rank):
        if self.codes[rank] is None:
            self.codes[rank] = self.zygote.poll(self.pids[rank])
        return self.codes[rank] is None

    def until(self, condition, limit_s=LIMIT_S):
        deadline = time.monotonic() + limit_s
        while not condition():
            assert time.monotonic() < deadline, f"the job hangs\n{self}"
            time.sleep(0.02)
        return self

    def until_printed(self, text, rank=0):
        return self.until(lambda: text in self.output(rank))

    def wait(self, stuck=(), limit_s=LIMIT_S):
        awaited = [rank for rank in range(len(self.pids)) if rank not in stuck]
        return self.until(lambda: not any(self.running(rank) for rank in awaited), limit_s)

    def kill(self):
        for rank, pid in enumerate(self.pids):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            self.until(lambda rank=rank: not self.running(rank))
        self.cleanup.close()

    def output(self, rank):
        return (self.folder / f"rank{rank}.log").read_text(errors="replace")

    @property
    def outputs(self):
        return [self.output(rank) for rank in range(len(self.pids))]

    @property
    def reports(self):
        return reports_in(self.folder / "reports")

    @property
    def notices(self):
        return [json.loads(p.read_text()) for p in sorted(self.folder.glob("reports/notice*.json"))]

    def assert_clean(self, gaps=()):
        """It was checked to the end. `gaps` are the codes of what it may have left out."""
        assert set(self.codes) == {0}, str(self)
        assert self.reports == [], str(self)
        left_out = {notice["code"] for notice in self.notices if notice["kind"] == "unchecked"}
        assert left_out <= set(gaps), str(self)
        return self

    def report(self, kind, suspects=None, mentions=(), told=(), within=None, besides=None):
        """The job's one report, which must also name each line that ends in `# blame`.

        `within` limits that to a range of the script's lines. Reports of the kind `besides`, from
        which the job recovers, are left out.
        """
        assert not any("WRONG-RESULT-USED" in text for text in self.outputs), str(self)
        assert not any("IMPORTED-BY-THE-CHECKER" in text for text in self.outputs), str(self)
        reports = [report for report in self.reports if report["kind"] != besides]
        assert len(reports) == 1, str(self)
        (report,) = reports
        assert report["kind"] in kind.split("|"), str(self)
        assert suspects is None or report["suspects"] == suspects, str(self)
        lines = enumerate(self.script.read_text().splitlines(), 1)
        lines = [(n, line) for n, line in lines if within is None or n in within]
        blamed = [f"{self.script.name}:{n}" for n, line in lines if line.endswith("# blame")]
        for word in [*blamed, *mentions]:
            start = r"(?<![A-Za-z0-9])" if word[0].isalnum() else ""
            assert re.search(start + re.escape(word) + r"(?!\d)", report["text"]), (word, str(self))
        for rank in told:
            assert report["text"].splitlines()[0] in self.output(rank), str(self)
        return report

    def __str__(self):
        parts = zip(self.codes, self.outputs, strict=True)
        return "\n".join(f"--- rank {n}, exit {c}\n{text}" for n, (c, text) in enumerate(parts))
