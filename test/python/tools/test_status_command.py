"""How `checked-nccl status` finds jobs and copes with bad answers, against stand-ins for ranks."""

import contextlib
import json
import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import LIMIT_S

from tools.command import COMMAND, HOSTILE, checked, started, status_of, waiting

pytestmark = pytest.mark.full_only
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

STAND_IN = Path(__file__).with_name("stand_in.py")


def answer(text="all is well", **changes):
    return json.dumps({"format": 1, "job": "a1", "summary": "", "text": text} | changes)


def next_line(process):
    assert select.select([process.stdout], [], [], LIMIT_S)[0]
    return process.stdout.readline()


@pytest.fixture
def stand_in(tmp_path):
    """Start a process that has a rank for each answer. It ends when its input does."""
    with contextlib.ExitStack() as stack:

        def start(*answers, job=None, under=(), names=None):
            files = [tmp_path / name for name in names or (os.urandom(8).hex() for _ in answers)]
            for file, text in zip(files, answers, strict=True):
                file.write_text(text)
            command = [*under, sys.executable, STAND_IN, job or os.urandom(8).hex(), *files]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(process)
            assert next_line(process) == b"listening\n"
            return process

        yield start


def needs(*command):
    if not shutil.which(command[0]) or subprocess.run([*command, "true"], timeout=30).returncode:
        pytest.skip(f"needs the right to run {' '.join(command)}")
    return command


def test_a_thousand_ranks_get_their_straggler_and_users_text_stays_text(stand_in, tmp_path):
    group = {"id": "1", "name": "##[x]\n", "size": 1024}
    times = [
        {"rank": rank, "groups": [group | {"waiting": waiting(1 if rank == 700 else 41)}]}
        for rank in range(1024)
    ]
    pid = stand_in(answer(HOSTILE + "\n", waiting=times, a_later_key=1)).pid
    job = status_of(pid, tmp_path)
    assert set(job) == {"format", "job", "summary", "text", "stragglers", "a_later_key"}
    place = {"place": "train.py:20", "op": "all_reduce"}
    times = {"seconds": 40, "span_s": 100, "share": 0.4, "gpu": False}
    assert job["stragglers"] == [{"ranks": [700], "group": "##[x]\n", **place, **times}]
    output = checked("status", "--pid", pid, cwd=tmp_path).stdout
    assert len(output.splitlines()) == 4
    assert output.endswith("(40%) for rank 700, most in all_reduce at train.py:20\n")
    assert not set(output) & set("\x1b\x00\u202e")


def test_a_launchers_job_is_found_and_a_rank_that_hangs_is_passed_over(stand_in, tmp_path):
    stand_in(answer("another job"))
    launcher = stand_in("", answer("rank 1"), answer("rank 2"), under=["sh", "-c", '"$@"; :', "-"])
    assert status_of(launcher.pid, tmp_path)["text"] == "rank 1"


def test_each_bad_answer_is_named(stand_in, tmp_path):
    bad = {
        '{"error": "not \\u001b you"}': r"refused: not \x1b you",
        answer()[:20]: "the answer is cut short",
        "[]": "the answer is not a status",
        answer(format=2): "the answer has format 2",
        answer(waiting=[{"rank": "0"}]): 'the answer is damaged: "rank" should be a whole number',
    }
    pid = stand_in(*bad).pid
    done = checked("status", "--json", "--pid", pid, cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[0]) == (1, '{"jobs": []}')
    for rank, message in enumerate(bad.values()):
        assert f"rank {rank} (pid {pid}): {message}" in done.stdout


def test_a_process_that_is_no_rank_or_is_not_there(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        done = checked("status", "--pid", process.pid, cwd=tmp_path)
    assert (done.returncode, "nor a descendant is a rank" in done.stdout) == (1, True)
    done = checked("status", "--watch", "--pid", process.pid, cwd=tmp_path)
    assert (done.returncode, f"there is no process {process.pid}" in done.stdout) == (2, True)


@as_root
def test_other_users_are_not_asked_or_believed(stand_in, tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=65534) as process:
        done = checked("status", "--pid", process.pid, cwd=tmp_path)
    assert (done.returncode, "a job answers only its own user" in done.stdout) == (2, True)
    done = checked("status", "--pid", stand_in(answer(), names=["nobody"]).pid, cwd=tmp_path)
    assert (done.returncode, "made by another user" in done.stdout) == (1, True), done.stdout


def test_all_jobs_are_found_with_no_pid(stand_in):
    """In a pid namespace of their own, where there is no other job to find."""
    first = stand_in(answer("one\nof one"), under=needs("unshare", "-npf", "--mount-proc"))
    (init,) = Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text().split()
    inside = needs("nsenter", "-t", init, "-n", "-p", "-m")
    stand_in(answer("two\nof two"), answer("two again"), under=[*inside, "unshare", "-n"])
    stand_in(*(answer(summary=f"lone {n}", job="0") for n in range(2)), job="0", under=inside)
    done = subprocess.run([*inside, COMMAND, "status"], capture_output=True, timeout=LIMIT_S)
    assert (done.returncode, done.stderr) == (0, b"")
    parts = done.stdout.decode().strip().split("\n\n")
    assert sorted(parts) == ["lone 0\nlone 1", "one\nof one", "two\nof two"]

    alone = ["unshare", "-npf", "--mount-proc", COMMAND, "status"]
    done = subprocess.run(alone, capture_output=True, timeout=LIMIT_S)
    assert (done.returncode, b"no checked job on this host" in done.stderr) == (1, True)


def test_a_namespace_that_cannot_be_entered(stand_in):
    powerless = needs("setpriv", "--bounding-set=-sys_admin")
    pid = stand_in(answer(), under=[*needs("unshare", "-n"), *powerless]).pid
    command = [*powerless, COMMAND, "status", f"--pid={pid}"]
    done = subprocess.run(command, capture_output=True, timeout=LIMIT_S)
    assert (done.returncode, b"run this command inside the container" in done.stderr) == (1, True)


def test_watch_asks_again_until_the_process_has_ended(stand_in, tmp_path):
    rank = stand_in(answer())
    with started("status", "--watch", "--json", "--pid", rank.pid, cwd=tmp_path) as watcher:
        for _ in range(2):
            assert json.loads(next_line(watcher))["jobs"][0]["text"] == "all is well"
        rank.stdin.close()
        assert watcher.wait(LIMIT_S) == 0
        assert watcher.stdout.read().endswith(f"process {rank.pid} has ended\n")
