"""What a late rank is doing, where it runs, and who says so."""

import datetime
import socket

import pytest

QUICK_EXIT = True

LATE = """
    import fcntl, filelock, socket, subprocess
    rank, world = start(timeout_s=1.5)
    if rank == 0:
        {before}
    dist.barrier()
    if rank == 1:
        {blocked}  # blame
    dist.all_reduce(torch.ones(1))  # blame
"""

WAITS = {
    "input": ("pass", "os.dup2(os.pipe()[0], 0); input()", "waits_for_input", "answer_the_prompt"),
    "terminal": ("pass", "os.read(os.openpty()[1], 1)", "waits_for_input", "answer_the_prompt"),
    "flock": (
        "fcntl.flock(held := open('lock', 'w'), fcntl.LOCK_EX)",
        "fcntl.flock(mine := open('lock', 'w'), fcntl.LOCK_EX)",
        "waits_for_lock",
        "find_the_lock",
    ),
    "lockf": (
        "fcntl.lockf(held := open('lock', 'w'), fcntl.LOCK_EX)",
        "fcntl.lockf(mine := open('lock', 'w'), fcntl.LOCK_EX)",
        "waits_for_lock",
        "find_the_lock",
    ),
    "filelock": (
        "(held := filelock.FileLock('lock')).acquire()",
        "filelock.FileLock('lock').acquire()",
        "waits_for_lock",
        "find_the_lock",
    ),
    "store": (
        "pass",
        "dist.distributed_c10d._get_default_store().wait(['key'], timedelta(seconds=60))",
        "waits_for_store",
        "set_the_key",
    ),
    "store, after a pause": (
        "pass",
        "subprocess.Popen('sleep .3; kill -STOP $PPID; sleep .05; kill -CONT $PPID', shell=True); "
        "dist.distributed_c10d._get_default_store().wait(['key'], timedelta(seconds=60))",
        "waits_for_store",
        "set_the_key",
    ),
    "own store": (
        "pass",
        "(own := dist.TCPStore('127.0.0.1', 0, 1, True)).get('key')",
        "waits_for_store",
        "set_the_key",
    ),
    "other socket": (
        "pass",
        "own = socket.create_server(('127.0.0.1', 0)); "
        "socket.create_connection(own.getsockname()).recv(1)",
        "busy",
        "raise_the_timeout",
    ),
}


@pytest.mark.parametrize(
    "wait", [pytest.param(w, marks=[] if w == "store" else pytest.mark.full_only) for w in WAITS]
)
def test_a_rank_that_is_blocked_is_not_called_slow(run, wait):
    before, blocked, state, advice = WAITS[wait]
    report = run(LATE.format(before=before, blocked=blocked), stuck=[1]).report("timeout", [1])
    assert [row["state_code"] for row in report["absent"]] == [state], report["text"]
    assert report["help_codes"] == [advice]


@pytest.mark.full_only
def test_a_report_says_when_it_was_made_and_where_a_dead_rank_ran(run, hosts):
    began = datetime.datetime.now(datetime.timezone.utc).replace(microsecond=0)
    source = """
        rank, world = start()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
    """
    job = run(source, 3, hosts=hosts)
    host = socket.gethostname()
    report = job.report("rank_lost", [2], [f"rank 2 is pid {job.pids[2]} on {host}"])
    assert report["processes"] == [{"rank": r, "host": host, "pid": job.pids[r]} for r in (2, 0, 1)]
    made = datetime.datetime.fromisoformat(report["time"].replace("Z", "+00:00"))
    assert began <= made <= datetime.datetime.now(datetime.timezone.utc)


@pytest.mark.full_only
def test_a_job_prints_one_notice_for_a_stall_that_spans_groups(launch, hosts):
    source = """
        rank, world = start()
        groups = [dist.new_group(ranks) for ranks in ([0, 1, 4], [2, 3, 4])]
        while rank == 4 and not os.path.exists("go"):
            time.sleep(0.02)
        for group in groups:
            if dist.get_rank(group) >= 0:
                dist.barrier(group)
        dist.barrier()
        time.sleep(0.2)  # A notice is withdrawn at the monitor's next step.
        finish()
    """
    job = launch(source, 5, hosts=hosts, CHECKED_NCCL_STALL_S="0.5", CHECKED_NCCL_DEBUG="1")
    job.until(lambda: all("sending Announcement" in job.output(rank) for rank in (1, 2, 3)))
    job.until(lambda: "notice: stall" in "".join(job.outputs))
    (job.folder / "go").touch()
    output = "".join(job.wait().assert_clean().outputs)
    assert (output.count("notice: stall"), output.count("notice withdrawn")) == (1, 1), output
