"""Jobs that cannot form."""

import os
import signal
import socket

import pytest
from tools.test_explain import explain

QUICK_EXIT = True

both_ways = pytest.mark.parametrize(
    "builtin", [pytest.param(False, marks=pytest.mark.full_only), True], ids=["named", "builtin"]
)


@both_ways
def test_a_rank_that_never_comes_is_named_in_one_notice_and_then_in_the_error(run, builtin):
    source = """
        if os.environ["RANK"] != "2":
            start(timeout_s=4)  # blame
    """
    job = run(source, 4, builtin=builtin, CHECKED_NCCL_STALL_S="1")
    # Under its own name, the checker is not reached until rank 0's store has all its clients.
    text = job.report("startup", [2], ["rank 2 has not come"])["text"]
    assert [text in output for output in job.outputs] == [builtin, True, False, True], str(job)
    assert "".join(job.outputs).count("notice: stall at start-up") == 1, str(job)


@pytest.mark.full_only
def test_rank_zero_can_be_the_one_that_is_missing_from_a_launchers_store(run):
    source = """
        port = int(os.environ["MASTER_PORT"])
        if os.environ["RANK"] == "0":
            agent = dist.TCPStore("127.0.0.1", port, 1, True)
            time.sleep(60)
        start(timeout_s=3)  # blame
    """
    job = run(source, 3, builtin=True, stuck=[0], TORCHELASTIC_USE_AGENT_STORE="True")
    job.report("startup", [0], ["rank 0 has not come"], told=[1, 2])


@both_ways
def test_a_rank_that_two_processes_claim_is_an_error_at_once(run, builtin):
    source = """
        os.environ["RANK"] = min(os.environ["RANK"], "1")
        start()  # blame
    """
    job = run(source, 3, builtin=builtin)
    claimants = [f"pid {pid} on {socket.gethostname()}" for pid in job.pids[1:]]
    job.report("startup", [1], [*claimants, "rank 2"], told=[0, 1, 2])
    assert job.reports[0]["text"] in explain(job.folder / "reports")


@both_ways
@pytest.mark.parametrize(("odd", "size"), [(2, 4), pytest.param(0, 2, marks=pytest.mark.full_only)])
def test_world_sizes_that_differ_are_an_error_after_which_the_job_can_form(run, builtin, odd, size):
    source = f"""
        if os.environ["RANK"] == "{odd}":
            os.environ["WORLD_SIZE"] = "{size}"
        with pytest.raises(dist.DistStoreError) as raised:
            start()  # blame
        assert isinstance(raised.value, checked_nccl.CollectiveError)
        print(raised.value)
        os.environ.update(WORLD_SIZE="3", MASTER_PORT=os.environ["SPARE_PORT"])
        start()
        dist.barrier()
        finish()
    """
    job = run(source, 3, builtin=builtin)
    job.report("startup", [odd], [f"world size {size}", "world size 3"], told=[0, 1, 2])
    assert job.codes == [0, 0, 0], str(job)


@pytest.mark.full_only
def test_a_rank_that_cannot_reach_the_store_says_so(run):
    source = """
        if os.environ["RANK"] == "1":
            start(timeout_s=1.5)  # blame
    """
    job = run(source, builtin=True, CHECKED_NCCL_STALL_S="0.2")
    job.report("startup", [], ["cannot reach the store at 127.0.0.1", "refused"], told=[1])
    assert job.output(1).count("notice: stall at start-up") == 1, str(job)


@pytest.mark.full_only
def test_a_late_rank_is_a_notice_that_is_withdrawn(launch):
    source = """
        while os.environ["RANK"] == "1" and not os.path.exists("go"):
            time.sleep(0.02)
        start()
        dist.barrier()
        finish()
    """
    job = launch(source, builtin=True, CHECKED_NCCL_STALL_S="0.5")
    job.until_printed("notice: stall at start-up: rank 1 has not come")
    (job.folder / "go").touch()
    assert "notice withdrawn: all ranks" in job.wait().assert_clean().output(0)
    assert job.output(1) == "JOB-STARTED\n"


@pytest.mark.full_only
def test_a_rank_that_is_started_again_is_not_taken_for_two(launch):
    source = """
        process = int(os.environ["RANK"])
        while process >= 2 and not os.path.exists(f"go{process}"):
            time.sleep(0.02)
        os.environ.update(RANK=str([0, 1, 1, 2][process]), WORLD_SIZE="3")
        start(timeout_s=60)
        dist.barrier()
        finish()
    """
    job = launch(source, 4, builtin=True, CHECKED_NCCL_STALL_S="0.5")
    job.until(lambda: "rank 2 has not come" in "".join(job.outputs))
    os.kill(job.pids[1], signal.SIGKILL)
    (job.folder / "go2").touch()
    with pytest.raises(AssertionError, match="hangs"):
        job.until(lambda: job.reports, limit_s=4)
    (job.folder / "go3").touch()
    job.wait()
    assert (job.reports, [job.codes[rank] for rank in (0, 2, 3)]) == ([], [0, 0, 0]), str(job)
