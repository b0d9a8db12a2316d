"""A rank that has taken a branch is told from one that has run out of batches."""

import textwrap

import pytest

pytestmark = pytest.mark.full_only

QUICK_EXIT = True

LOOP = """
rank, world = start()
model = DDP(nn.Linear(2, 1))
def is_due():
    return rank == 0
def report(value):
    if rank != 0:
        return
    dist.all_reduce(value)
for epoch in range(2):
    for step in range({steps}):
        {before}
        loss = model(torch.ones(2)).sum()
        {between}
        loss.backward()
        {after}
    {at_end}
"""

TRAINING = {
    "extra call after a step": (
        {"after": "if rank == 0 and step == 2: dist.barrier()"},
        "branch_for_all",
        "`if rank == 0 and step == 2` at program.py:23",
    ),
    "extra call before backward": (
        {"between": "if is_due() and step == 2: dist.barrier()"},
        "branch_for_all",
        "`if is_due() and step == 2`",
    ),
    "helper that returns early": (
        {"at_end": "report(torch.ones(7))"},
        "branch_for_all",
        "early exit `if rank != 0`",
    ),
    "branch after the loop": (
        {"at_end": "if is_due(): dist.barrier()"},
        "fewer_passes",
        "took a branch",
    ),
    "uneven batches": (
        {"steps": "3 + rank", "at_end": "dist.barrier()"},
        "uneven_batches",
        "3 on rank 0, 4 on rank 1",
    ),
    "break on one rank": (
        {"after": "if (rank, step) == (0, 2): break", "at_end": "dist.barrier()"},
        "fewer_passes",
        "a way out of the loop, as at program.py:23",
    ),
    "no backward": (
        {
            "between": "if (rank, step) == (0, 3): break",
            "at_end": "dist.barrier()",
        },
        "dropped_step",
        "rank 0 dropped a step",
    ),
}


@pytest.mark.parametrize("fault", TRAINING)
def test_ddps_counts_name_a_cause_only_with_the_place_of_the_rank(run, fault):
    lines, code, words = TRAINING[fault]
    usual = {"steps": 4, "before": "", "between": "", "after": "", "at_end": ""}
    report = run(LOOP.format(**usual | lines)).report("mismatch", mentions=[words])
    assert report["help_codes"] == [code], report["text"]


@pytest.mark.parametrize(
    ("condition", "said"),
    [
        (
            "rank == 1 and step == 2",
            "rank 1 seems to have made an extra all_reduce at program.py:11",
        ),
        ("rank != 1 or step != 2", "rank 1 seems to have skipped the all_reduce at program.py:11"),
    ],
)
def test_the_odd_call_is_named_though_the_fault_shows_later(run, condition, said):
    source = f"""
        rank, world = start()
        for step in range(4):
            if {condition}:
                dist.all_reduce(torch.ones(1))
            dist.all_reduce(torch.ones(1))
            dist.barrier()
    """
    job = run(textwrap.dedent(source).lstrip(), 3, CHECKED_NCCL_CALLSITES="off")
    job.report("mismatch", [1], [said, f"`if {condition}`"])


def test_a_file_that_has_changed_is_not_quoted(run):
    report = run("""
        rank, world = start()
        helper = f"helper{rank}.py"
        time.sleep(0.05)  # A file's time is coarser than the clock.
        with open(helper, "w") as file:
            file.write("if rank == 0:\\n    pass\\n")
        dist.all_reduce(torch.ones(1))
        exec(compile("\\nrank or dist.barrier()", helper, "exec"))
        dist.all_reduce(torch.ones(1))
    """).report("mismatch")
    assert "in_branch" not in report["note_codes"], report["text"]


def test_a_save_that_one_rank_makes_after_the_others_have_left_is_named(run):
    report = run("""
        import torch.distributed.checkpoint as dcp
        rank, world = start()
        if rank == 0:
            dcp.save({"weight": torch.ones(2)}, checkpoint_id="saved")  # blame
        finish()
    """).report("skipped", mentions=["torch.distributed.checkpoint.save", "no_dist=True"])
    assert report["help_codes"] == ["feature_needs_all"]


def test_a_recompile_on_one_rank_is_named(run):
    report = run("""
        rank, world = start()
        # As torch's own passes do that agree on a decision; those need a GPU.
        source = "def synced(graph, inputs): dist.all_gather_object([0, 0], 1); return graph"
        exec(compile(source, torch.__file__, "exec"))
        double = torch.compile(lambda x: x * 2, backend=synced, dynamic=False)
        for step in range(3):
            double(torch.ones(2 + (rank, step).count(1) // 2))  # blame
            dist.barrier()
    """).report("mismatch", mentions=["rank 1 entered a compilation by torch.compile"])
    assert "TORCH_LOGS=recompiles" in report["helps"][0]


def test_two_threads_on_one_group_are_named(run):
    report = run("""
        rank, world = start()
        dist.barrier()
        if rank == 0:
            dist.barrier()
        else:
            monitor = threading.Thread(None, lambda: dist.all_reduce(torch.ones(1)), "monitor")
            monitor.start()
            monitor.join()
    """).report("mismatch", mentions=['on thread "monitor"'])
    assert report["help_codes"] == ["group_for_thread"]
    assert sorted(call["thread"] for call in report["calls"]) == ["", "monitor"]
