"""Sites of calls that an installed package makes for the user."""

import textwrap

import pytest
from tools.test_explain import explain

QUICK_EXIT = True

PACKAGE = """
import torch, torch.distributed as dist

def mean(depth, dtype=torch.float32):
    if depth:
        return mean(depth - 1, dtype)
    dist.all_reduce(torch.ones(1, dtype=dtype))

def evaluate(dtype):
    mean(10, dtype)

def fit(stop_early, dtype):
    mean(0)
    if stop_early:
        evaluate(dtype)
    else:
        mean(10)
"""

INSTALL = f"""
import types
framework = types.ModuleType("framework")
exec(compile({PACKAGE!r}, "/venv/site-packages/framework/loop.py", "exec"), vars(framework))
rank, world = start()
"""


def program(source):
    return INSTALL + textwrap.dedent(source)


@pytest.mark.parametrize("depth", [pytest.param(10, marks=pytest.mark.full_only), 700])
def test_strict_reaches_the_users_line_at_any_depth(run, depth):
    source = f"""
        if rank:
            framework.mean({depth})  # blame
        else:
            framework.mean({depth})  # blame
        wrong_result_used()
    """
    job = run(program(source), CHECKED_NCCL_CALLSITES="error")
    job.report("callsite", [], ["through framework/loop.py:7 in mean"], told=[0, 1])


@pytest.mark.full_only
def test_a_library_may_reach_a_call_by_different_ways(run):
    source = "framework.fit(rank == 0, torch.float32)\nfinish()"
    run(program(source), CHECKED_NCCL_CALLSITES="error").assert_clean()


@pytest.mark.full_only
def test_with_no_frame_of_the_users_the_librarys_stand_in(run):
    source = """
        trainer = threading.Thread(None, framework.fit, "fit", (rank == 0, torch.float32))
        other = "/venv/site-packages/framework/other.py"
        exec(compile("def evaluate(dtype): mean(0)", other, "exec"), vars(framework))
        trainer.start()
        trainer.join()
    """
    job = run(program(source), CHECKED_NCCL_CALLSITES="error")
    job.report("callsite", [], ["framework/other.py:1 in evaluate", 'on thread "fit"'])


@pytest.mark.full_only
def test_where_the_stacks_part_is_the_headline_and_the_dtype_a_symptom(run):
    job = run(program("framework.fit(rank == 1, torch.int32)  # blame"), 3)
    report = job.report("mismatch", [1], ["rank 1 took another path inside framework"])
    partings = [[(f["line"], f["function"]) for f in call["parting"]] for call in report["calls"]]
    assert partings == [
        [(17, "fit"), (6, "mean"), (6, "mean")],
        [(15, "fit"), (10, "evaluate"), (6, "mean")],
    ]
    assert report["help_codes"] == ["same_order"]
    page = job.folder / "page.html"
    _, table = explain(job.folder / "reports", "--html", page, COLUMNS="200").split(report["text"])
    for line in (15, 17):
        assert f"parts at framework/loop.py:{line} in fit" in table
        assert f"<small>parts at framework/loop.py:{line} in fit</small>" in page.read_text()
    assert page.read_text().count("stacks part here") == 2


@pytest.mark.full_only
def test_ranks_that_parted_inside_a_library_were_not_at_the_same_line(run):
    source = """
        framework.fit(rank == 1, torch.float32)
        dist.all_reduce(torch.ones(1 + rank))
    """
    run(program(source)).report(
        "mismatch",
        mentions=[
            "last at the same line at call 1",
            "they parted at call 2",
            "(through framework/loop.py:15)",
        ],
    )
