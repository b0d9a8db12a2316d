"""`checked-nccl status` on real jobs."""

import json
import os
import signal
import subprocess

import pytest
from jobs import python

from tools.command import checked, line_of, state_of, status_of, status_when, until

pytestmark = pytest.mark.full_only
QUICK_EXIT = True

HOLDS_THE_GIL = """
    import ctypes
    rank, world = start()
    dist.barrier()
    if rank == world - 1:
        ctypes.PyDLL(None).pause()  # late
    dist.all_reduce(torch.ones(2))  # waits
"""
AS_NOBODY = """
import os, socket, sys
from checked_nccl.cli import discovery
((first, *_),) = discovery.jobs(int(sys.argv[1]))
os.setuid(65534)
with socket.socket(socket.AF_UNIX) as server:
    server.settimeout(60)
    server.connect(first.address)
    print(server.makefile().read())
"""


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: state_of(pid) == "T")


def test_a_rank_that_holds_the_gil_and_is_then_stopped(launch, tmp_path):
    job = launch(HOLDS_THE_GIL, 4, hosts=2).until_printed("JOB-STARTED")
    late = line_of(job.script, "late")
    found = status_when(
        lambda found: (
            found["waits"] == [{"ranks": [0, 1, 2], "for": [3]}] and late in found["text"]
        ),
        job.pids[0],
        tmp_path,
    )
    assert (found["world_size"], found["held_up_by"], found["silent"]) == (4, [3], [])
    assert found["observed"] is False
    assert {row["check"] for row in found["coverage"] if not row["on"]} == {"values"}
    assert "not checked: values (CHECKED_NCCL_VALUES is off)" in found["text"]
    assert [process["pid"] for process in found["processes"]] == job.pids
    (row,) = [row for row in found["rows"] if row["ranks"] == [0, 1, 2]]
    assert (row["op"], row["seq"], row["waits_for"]) == ("all_reduce", 2, [3])
    assert 0 < row["min_s"] <= row["max_s"]
    text = checked("status", "--pid", job.pids[3], cwd=tmp_path).stdout
    for part in ("ranks 0-2", "rank 3", late, line_of(job.script, "waits")):
        assert part in text

    if os.geteuid() == 0:
        assert set(json.loads(python("-c", AS_NOBODY, job.pids[0]).stdout)) == {"error"}

    for rank in (3, 0):
        stop(job.pids[rank])
    assert status_of(job.pids[0], tmp_path)["silent"] == [0, 3]
    for rank in (1, 2):
        stop(job.pids[rank])
    done = checked("status", "--pid", job.pids[0], cwd=tmp_path)
    assert done.returncode == 1
    assert f"ranks 0-3 (pid {job.pids[0]}, ...): stopped" in done.stdout
    assert job.reports == []


def test_a_rank_whose_job_has_not_formed(launch, tmp_path):
    job = launch("time.sleep(600) if os.environ['RANK'] == '1' else start()", builtin=True)
    found = status_when(lambda found: True, job.pids[0], tmp_path)
    assert (found["job"], found["rank"], found["stragglers"]) == ("0", 0, [])


def test_ranks_in_two_network_namespaces(two_hosts, launch, tmp_path):
    """The command is in neither."""
    source = f"""
    import ctypes
    with open("/run/netns/" + {two_hosts}[int(os.environ["RANK"]) // 2]) as host:
        assert ctypes.CDLL(None).setns(host.fileno(), 0) == 0
    """
    for host in two_hosts:  # The kernel can take a second to call a new link running.
        show = ["ip", "-n", host, "link", "show", "wire"]
        until(lambda show=show: b"state UP" in subprocess.check_output(show, timeout=30))
    network = {"MASTER_ADDR": "192.0.2.1", "GLOO_SOCKET_IFNAME": "wire"}
    job = launch(source + HOLDS_THE_GIL, 4, hosts=2, **network)
    late = line_of(job.script, "late")
    found = status_when(
        lambda found: found["held_up_by"] == [3] and late in found["text"], job.pids[0], tmp_path
    )
    assert (found["rank"], found["hosts"], found["silent"]) == (0, 2, [])
    for rank in (0, 1):
        stop(job.pids[rank])
    found = status_of(job.pids[0], tmp_path)
    assert (found["rank"], found["silent"]) == (2, [0, 1])
