"""What a job leaves behind when it stalls or is stopped, and what `explain` makes of that."""

import os
import signal
import sys

import pytest
from jobs import LIMIT_S

from tools.command import line_of, started, status_when
from tools.test_explain import assert_shows, explain
from tools.test_run import FORKER, START
from tools.test_traces import traces

pytestmark = pytest.mark.full_only

STALLS = """
    rank, world = start()
    dist.barrier()
    while rank == 2 and not os.path.exists("go"): time.sleep(0.02)  # late
    dist.all_reduce(torch.ones(1))  # waits
    finish()
"""


def reasons(folder):
    return [trace["reason"] for trace in traces(folder)]


def assert_held_up(output, script, moment, waiters, late):
    call = line_of(script, "waits")
    assert_shows(
        output,
        f"^who waited for whom at {moment}.*: held up by rank {late}$",
        rf"^  rank {late} +had not come\n +at {line_of(script, 'late')} ",
        rf"^  {waiters} +waited .* for rank {late}\n.*, call 2 of .*\n +at {call} ",
    )


def test_a_stall_is_saved_at_once_and_again_on_sigterm(launch):
    job = launch(STALLS, 3, hosts=2, CHECKED_NCCL_STALL_S="1")
    folder = job.folder / "reports"
    job.until(lambda: reasons(folder) == ["stall"] * 3 and any(folder.glob("notice-*-first.json")))
    output = explain(folder)
    assert_held_up(output, job.script, "the stall", "ranks 0-1", 2)
    assert output.splitlines()[0] in "".join(job.outputs)
    assert "went ahead" not in output

    for pid in job.pids:
        os.kill(pid, signal.SIGTERM)
    assert job.wait().codes == [-signal.SIGTERM] * 3
    assert [trace["signal"] for trace in traces(folder)] == ["SIGTERM"] * 3
    assert_held_up(explain(folder), job.script, "SIGTERM", "ranks 0-1", 2)


def test_a_stall_that_ends_is_no_finding(launch):
    job = launch(STALLS, 3, CHECKED_NCCL_STALL_S="1", CHECKED_NCCL_TRACE="1", QUICK_EXIT="1")
    folder = job.folder / "reports"
    job.until(lambda: any(folder.glob("notice*.json")))
    (job.folder / "go").touch()
    job.wait().assert_clean()
    output = explain(folder)
    assert "the call went ahead after all" in output
    assert "held up" not in output


HANDLERS = """
    number, own = signal.Signals[os.environ["SIGNAL"]], int(os.environ["RANK"])
    def leave(*_):
        print("handled")
        sys.exit(40 + own)
    if own == 1:
        signal.signal(number, leave)
    if own == 3:
        signal.signal(number, signal.SIG_IGN)
    rank, world = start()
    if own == 2:
        signal.signal(number, leave)
        time.sleep(0.5)  # The checker steps in front of a new handler at its next tick.
    dist.barrier()
    print("ready")
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_handlers_and_exit_statuses_are_as_on_plain_gloo(launch, number):
    """The ranks have no handler, one from before the job, one from after it, and SIG_IGN."""
    jobs = [
        launch(HANDLERS, 4, BACKEND=backend, SIGNAL=number.name)
        for backend in ("gloo", "checked_nccl")
    ]
    for job in jobs:
        for rank in range(4):
            job.until_printed("ready", rank)
        for pid in job.pids:
            os.kill(pid, number)
    for job in jobs:
        job.wait(stuck=[3])
        (job.folder / "go").touch()
    for job in jobs:
        assert job.wait().codes == [-number, 41, 42, 0], str(job)
        assert [output.count("handled") for output in job.outputs] == [0, 1, 1, 0]
    saved = traces(jobs[1].folder / "reports")
    assert [(trace["rank"], trace["signal"]) for trace in saved[:3]] == [
        (rank, number.name) for rank in range(3)
    ]


def test_ctrl_c_on_run_keeps_the_folder_for_explain(tmp_path):
    script = tmp_path / "train.py"
    source = "dist.barrier()\nif rank: time.sleep(600)  # late\ndist.barrier()  # waits\n"
    script.write_text(START + source)
    (tmp_path / "forker.py").write_text(FORKER)
    with started("run", "--", sys.executable, "forker.py", cwd=tmp_path) as process:
        status_when(
            lambda found: found["held_up_by"] == [1] and line_of(script, "late") in found["text"],
            process.pid,
            tmp_path,
        )
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=LIMIT_S)[0]
    assert process.returncode == 130, output
    (folder,) = tmp_path.glob("checked-nccl-*")
    assert f"for who was waiting for whom: checked-nccl explain {folder}\n" in output
    assert_held_up(explain(folder), script, "SIGINT", "rank 0", 1)
