"""Several worlds in one process, as where trainers send their weights to servers."""

import pytest

QUICK_EXIT = True

# Processes 0 and 1 train, and process 2 serves. Trainer 0 and the server share a third world.
WORLDS = """
    from torch.distributed import distributed_c10d as c10d

    process, backend = int(os.environ["RANK"]), os.environ["BACKEND"]
    name, rank, size = ("train", process, 2) if process < 2 else ("serve", 0, 1)
    dist.init_process_group(backend, store=dist.FileStore(name, size), rank=rank, world_size=size)

    def side_world(name="sync", backend=backend, make=c10d._new_process_group_helper):
        store, timeout = dist.FileStore(name, 2), timedelta(seconds=60)
        backend = dist.Backend(backend)
        group, _ = make(2, process // 2, [], backend, store, group_name=name, timeout=timeout)
        c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
        return group

    def sync(group, count=2):
        weights = torch.full((count,), 7.0 + process)
        dist.broadcast(weights, 0, group=group)  # blame
        assert weights.eq(7).all()

    def step():
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group())
        assert total.item() == size
"""


@pytest.mark.parametrize("builtin", [False, True])
def test_worlds_come_and_go_beside_the_default_one(on_both, builtin):
    program = """
    for turn in range(3):
        if process != 1:
            side = side_world(f"sync{turn}")
            sync(side)
        step()
        if process != 1 and turn != 1:
            dist.destroy_process_group(side)
    finish()
    """
    on_both(WORLDS + program, 3, builtin=builtin)


def test_a_fault_in_one_world_leaves_the_others_working(run):
    program = """
    if process != 1:
        with pytest.raises(checked_nccl.CollectiveError):
            sync(side_world(), 2 + process)
    step()
    """
    job = run(WORLDS + program, 3)
    job.report("mismatch", [], ["[2]", "[4]"])
    assert job.codes == [0, 0, 0], str(job)


@pytest.mark.full_only
def test_a_world_with_a_member_that_lacks_the_checker_runs_unchecked_and_says_so(run):
    program = """
    if process != 1:
        make = c10d._new_process_group_helper
        sync(side_world(make=make.__wrapped__ if process else make))
    step()
    finish()
    """
    job = run(WORLDS + program, 3, builtin=True, CHECKED_NCCL_STALL_S="2")
    assert 'group "sync" is not checked' in job.assert_clean(gaps=["not_checked"]).output(0)


@pytest.mark.full_only
def test_a_world_that_names_the_checker_says_whom_it_waits_for(launch):
    program = """
    if process != 1:
        side_world(backend="gloo" if process else backend)
    """
    launch(WORLDS + program, 3, CHECKED_NCCL_STALL_S="1").until_printed("rank 1")
