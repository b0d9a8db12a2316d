"""Calls that miss each other by their group, and messages that are not as many at both ends."""

import pytest

pytestmark = pytest.mark.full_only

QUICK_EXIT = True


def test_a_message_whose_group_one_end_forgot(run):
    report = run("""
        rank, world = start()
        pair = dist.new_group([0, 1])
        if rank == 0:
            dist.send(torch.ones(2), 1, group=pair)  # blame
        else:
            dist.recv(torch.ones(2), 0)  # blame
    """).report("deadlock", mentions=["group="], told=[0, 1])
    assert report["help_codes"] == ["same_group"]


@pytest.mark.parametrize("then", ["dist.barrier()", "dist.new_group([0, 1, 2])", "finish()"])
def test_a_new_group_that_one_rank_skipped(run, then):
    source = f"""
        rank, world = start()
        if rank != 2:
            dist.new_group([0, 1] if "new_group" in {then!r} else [0, 1, 2])
        {then}
    """
    report = run(source, 3).report("deadlock|mismatch|skipped")
    assert "must call new_group for every group" in report["helps"][0], report["text"]


@pytest.mark.parametrize(
    ("then", "kind"),
    [("dist.recv(batch, 1)", "deadlock"), ("dist.barrier()", "deadlock"), ("", "skipped")],
)
def test_stages_that_count_their_micro_batches_differently(run, then, kind):
    source = f"""
        rank, world = start()
        batch = torch.ones(2)
        for _ in range(3 + rank):
            dist.recv(batch, 0) if rank else dist.send(batch, 1)  # blame
        {then}
    """
    counts = "rank 1 has made 4 recvs from rank 0, which has made 3 sends to it"
    assert run(source).report(kind, mentions=[counts])["help_codes"] == ["same_message_count"]


def test_a_program_that_has_irecv_is_not_told_to_use_it(run):
    report = run("""
        rank, world = start()
        dist.irecv(torch.ones(2), 1 - rank).wait()  # blame
    """).report("deadlock")
    assert report["help_codes"] == ["start_before_waiting"]
