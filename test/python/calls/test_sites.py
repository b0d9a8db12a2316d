"""The call-site policy, and what a report says of where the ranks parted."""

import pytest
import torch
import torch.distributed as dist
from jobs import CASES

from checked_nccl.testing import expect_finding

QUICK_EXIT = True

SWAPPED = """
    def loss():
        dist.all_reduce(torch.ones(1))  # blame
    def accuracy():
        dist.all_reduce(torch.ones(1))  # blame
    rank, world = start()
    for step in range(6):
        for log in (accuracy, loss) if rank == 1 and step % 2 else (loss, accuracy):
            log()
    finish()
"""


def test_a_pair_of_sites_gets_one_warning(run, hosts):
    job = run(SWAPPED, 3, hosts=hosts)
    assert job.report("callsite", [1], told=[0])["severity"] == "warning"
    assert job.codes == [0, 0, 0]


def test_off_gives_no_warning(run):
    run(SWAPPED, 3, CHECKED_NCCL_CALLSITES="off").assert_clean()


def test_strict_sees_through_a_shared_helper(run):
    run(
        """
        def mean(value):
            dist.all_reduce(value)
        rank, world = start()
        if rank != 1:
            mean(torch.ones(1))  # blame
            wrong_result_used()
        mean(torch.ones(1))  # blame
        """,
        3,
        CHECKED_NCCL_CALLSITES="error",
    ).report("callsite", [1], told=[0, 1, 2])


def test_strict_leaves_alone_what_is_exempt(run):
    for name, ranks in [
        ("different_lines_same_collective", 3),
        ("collectives_from_callbacks", 2),
        ("ddp_join_and_zero", 2),
    ]:
        job = run(CASES / f"healthy/{name}.py", ranks, CHECKED_NCCL_CALLSITES="error")
        job.assert_clean(gaps=["local_step"] * ("join" in name))


@pytest.mark.checked_ranks(2, env={"CHECKED_NCCL_CALLSITES": "error"})
def test_install_prefixes_may_differ():
    folder = "/opt/venv/lib/site-packages" if dist.get_rank() else "/home/src"
    value = torch.ones(1)
    exec(compile("dist.all_reduce(value)", f"{folder}/trainer/loop.py", "exec"))
    assert value.item() == 2


def test_a_parting_is_cited_a_thousand_calls_later(run):
    report = run(
        """
        rank, world = start()
        dist.barrier()  # blame
        for step in range(500):
            if (rank, step) != (1, 0):
                dist.all_reduce(torch.ones(1))  # blame
            dist.all_reduce(torch.ones(1))  # blame
        dist.barrier()
        """,
        3,
        CHECKED_NCCL_CALLSITES="off",
    ).report("mismatch", [1], ["last at the same line at call 1", "they parted at call 2"])
    assert report["seq"] == 1001
    assert [past["seq"] for past in report["history"]] == list(range(993, 1001))


@pytest.mark.checked_ranks(2)
@expect_finding("mismatch", suspects=[], match=r"made\.py:200\b")
def test_code_that_is_made_and_dropped_keeps_its_own_lines():
    for line in range(1, 200):
        size = 1 + (dist.get_rank() and line == 199)
        exec(compile("\n" * line + f"dist.all_reduce(torch.ones({size}))", "made.py", "exec"))
