"""The checker's own trouble, as a program sees it."""

import re

import pytest

pytestmark = pytest.mark.full_only

QUICK_EXIT = True


def test_a_message_that_cannot_be_sent_is_an_internal_error_on_every_rank(run, hosts):
    job = run(
        """
        rank, world = start()
        dist.barrier()
        with pytest.raises(checked_nccl.CollectiveError) as caught:
            if rank == 0:
                send = lambda: dist.send(torch.ones(1), 1)
                send.__code__ = send.__code__.replace(co_name="x" * (17 << 20))
                send()
            dist.recv(torch.ones(1), (rank - 1) % world)
        assert caught.value.report["kind"] == "internal_error"
        with pytest.raises(checked_nccl.CollectiveError, match="internal_error"):
            dist.barrier()
        """,
        ranks=3,
        hosts=hosts,
    )
    assert job.codes == [0, 0, 0], str(job)
    report = job.report("internal_error", [], mentions=["rank 0", "bytes long"])
    assert "frozen" not in report["text"]


def test_the_debug_log_follows_a_call_from_its_vote_to_its_report(run):
    program = """
        rank, world = start()
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1 + rank))
    """
    logged = run(program, hosts=2, CHECKED_NCCL_DEBUG="1")
    logged.report("mismatch")
    lines = re.findall(r"^checked_nccl: debug: rank 1 at [\d.]+: (.*)", logged.output(1), re.M)
    rest = iter(lines)
    for step in [
        "made all_reduce as call 1 of lane",
        "sending MergedVotes from call 1",
        "matched call 1",
        "launching call 1",
        "made all_reduce as call 2",
        "got Announcement from rank 0",
        "ended call 2",
    ]:
        assert any(line.startswith(step) for line in rest), (step, lines)
    assert not any(line.startswith("launching call 2") for line in lines)
    assert "checked_nccl: debug" not in run(program).output(1)


def test_a_group_can_be_checked_after_the_worlds_meeting_has_failed(run):
    run("""
        rank = int(os.environ["RANK"])
        store = dist.FileStore("store", 2)
        os.environ["CHECKED_NCCL_CALLSITES"] = ["warn", "off"][rank]
        with pytest.raises(ValueError, match="disagree on CHECKED_NCCL_CALLSITES"):
            dist.init_process_group("checked_nccl", store=store, rank=rank, world_size=2)
        dist.init_process_group("gloo", store=dist.PrefixStore("2", store), rank=rank, world_size=2)
        del os.environ["CHECKED_NCCL_CALLSITES"]
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group(backend="checked_nccl"))
        assert total.item() == 2
        finish()
    """).assert_clean()
