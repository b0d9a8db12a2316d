"""Runs the installed `checked-nccl` command, and writes the files that it reads."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import sysconfig
import time
from pathlib import Path

from jobs import LIMIT_S, clean_environment

COMMAND = Path(sysconfig.get_path("scripts"), "checked-nccl")
HOSTILE = "\x1b[2J</td><script>document.title='forged'</script>]]>&%0A\n::error::forged\u202e\x00"


def environment(**extra):
    env = clean_environment(COLUMNS="120", TERM="xterm")
    return {k: v for k, v in env.items() if not k.startswith(("GITHUB_", "NO_COLOR"))} | extra


@contextlib.contextmanager
def started(*arguments, cwd, env=None, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | streams
    command = [COMMAND, *map(str, arguments)]
    env = environment(TMPDIR=str(cwd), **env or {})
    with subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(15)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def checked(*arguments, cwd, **env):
    """`stdout` has both streams, in the order of a screen."""
    with started(*arguments, cwd=cwd, env=env) as process:
        output = process.communicate(timeout=LIMIT_S)[0]
    return subprocess.CompletedProcess(arguments, process.returncode, output)


def status_of(pid, cwd):
    """The one job that `status --json` finds."""
    done = checked("status", "--json", "--pid", pid, cwd=cwd)
    assert done.returncode == 0, done.stdout
    (job,) = json.loads(done.stdout)["jobs"]
    return job


def status_when(condition, pid, cwd):
    """Ask until the job is there and meets the condition."""
    deadline = time.monotonic() + LIMIT_S
    while True:
        done = checked("status", "--json", "--pid", pid, cwd=cwd)
        assert done.returncode in (0, 1) and time.monotonic() < deadline, done.stdout
        for job in filter(condition, json.loads(done.stdout.partition("\n")[0])["jobs"]):
            return job
        time.sleep(0.2)


def line_of(script, mark):
    """Such as "train.py:7", for the line that ends in the comment `mark`."""
    lines = enumerate(script.read_text().splitlines(), 1)
    (number,) = [number for number, line in lines if line.endswith(f"# {mark}")]
    return f"{script.name}:{number}"


def on_terminal(*arguments, cwd, **env):
    ours, theirs = pty.openpty()
    output, deadline = b"", time.monotonic() + LIMIT_S
    with started(*arguments, cwd=cwd, env=env, stdout=theirs, stderr=theirs) as process:
        while process.poll() is None or select.select([ours], [], [], 0)[0]:
            assert time.monotonic() < deadline, output
            if select.select([ours], [], [], 0.05)[0]:
                output += os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    return output.decode()


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None


def has_ended(pid):
    return state_of(pid) in ("Z", None)


def until(condition):
    deadline = time.monotonic() + LIMIT_S
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def frame(file, line, function="main", library=False):
    return {"file": str(file), "line": line, "function": function, "library": library}


def report(**changes):
    return {
        "format": 1,
        "kind": "mismatch",
        "severity": "error",
        "suspects": [],
        "group": "default",
        "seq": 1,
        "calls": [],
        "absent": [],
        "history": [],
        "text": "checked_nccl: the headline\n\n  help: the help",
    } | changes


def internal_error():
    return report(kind="internal_error", group="", seq=None)


def call(seq, line=1, text="all_reduce(float32[4], SUM, cpu)", vote="agreed", **changes):
    made = 10**18 + (seq or 0) * 10**6
    passed = vote in ("agreed", "apart")
    return {
        "seq": seq,
        "op": text.partition("(")[0],
        "call": text,
        "site": line - 1,
        "site_key": f"{line:x}",
        "fingerprint": text,
        "bytes": 16,
        "vote": vote,
        "made_ns": made,
        "agreed_ns": made + 10**5 if passed else None,
        "ended_ns": made + 3 * 10**5 if passed else None,
    } | changes


def save_job(folder, calls, finding=None, *, job="a1", name="default", file="/gone/train.py"):
    """Write a job that no test could run: `calls` has each rank's list, or None for no trace."""
    folder.mkdir(exist_ok=True)
    if finding:
        (folder / f"report-{job}.json").write_text(json.dumps(finding))
    ranks = list(range(len(calls)))
    failed = bool(finding) and finding["severity"] == "error"
    for rank, own in enumerate(calls):
        group = {"id": "1", "name": name, "device": "cpu", "ranks": ranks, "failed": failed}
        trace = {
            "format": 1,
            "job": job,
            "rank": rank,
            "world_size": len(calls),
            "host": "node",
            "reports": [job] if finding else [],
            "saved_ns": 2 * 10**18,
            "sites": [[frame(file, line)] for line in range(1, 10)],
            "groups": [group | {"calls": own}],
        }
        if own is not None:
            (folder / f"trace-{job}-rank{rank}.json").write_text(json.dumps(trace))
    return folder


def amend(folder, rank, group=None, **keys):
    """Add keys to a trace of `save_job`, and to its one group."""
    path = folder / f"trace-a1-rank{rank}.json"
    trace = json.loads(path.read_text()) | keys
    trace["groups"][0] |= group or {}
    path.write_text(json.dumps(trace))


def waiting(total_s, span_s=100, place="train.py:20"):
    sites = [{"place": place, "op": "all_reduce", "seconds": total_s, "calls": 9}]
    return {"span_s": span_s, "total_s": total_s, "sites": sites}


def wait(seq, line=1, **changes):
    return {
        "group": "1",
        "seq": seq,
        "peer": None,
        "op": "all_reduce",
        "call": "all_reduce(float32[4], SUM, cpu)",
        "stack": [frame("/gone/train.py", line)],
        "waited_s": 31.0,
        "on_gpu": False,
        "matched": False,
    } | changes


def save_stall(folder, ranks=4, late=2):
    """At call 2, one rank is still at line 3, and has kept the others waiting before."""
    calls = [[call(1)] + [call(2, vote="open")] * (rank != late) for rank in range(ranks)]
    save_job(folder, calls)
    for rank in range(ranks):
        group = {"next_seq": len(calls[rank]) + 1, "waiting": waiting(1 if rank == late else 41)}
        at = [frame("/gone/train.py", 3 if rank == late else 1)]
        amend(folder, rank, group, reason="stall", at=at, waits=[wait(2)] * (rank != late))
    waiters = [{"ranks": [rank for rank in range(ranks) if rank != late], "call": "all_reduce"}]
    notice = report(kind="stall", severity="notice", job="a1", seq=2, calls=waiters)
    (folder / "notice-a1-first.json").write_text(json.dumps(notice))
    return folder


def save_large_job(folder, file="/gone/train.py"):
    """1,024 ranks whose windows differ. Rank 700 strays at call 199, and is stopped at 200."""
    calls = []
    for rank in range(1024):
        odd = rank == 700
        own = [call(seq) for seq in range(137 + rank % 5, 199)]
        own.append(call(199, 2 + odd, vote="apart"))
        own.append(call(200, 4 + odd, f"all_reduce(float32[{4 + odd}], SUM, cpu)", "refused"))
        calls.append(own)
    return save_job(folder, calls, report(suspects=[700], seq=200), file=file)
