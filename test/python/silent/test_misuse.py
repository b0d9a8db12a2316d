"""What torch accepts, and is nearly always a mistake."""

import pytest

from silent.common import TRAINING, line_of

QUICK_EXIT = True


def test_only_a_long_run_of_equal_gradients_is_taken_for_unsharded_data(run):
    source = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def fit(model, shared, same_each_time=False):
        # Each has a group of its own, since a group's gradients are judged together.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0 if same_each_time else 0.1)
        for step, batch in enumerate(torch.rand(40, world, 3, 4), 1):
            batch = batch[0 if shared(step) else rank]
            backward(model, torch.ones(3, 4) if same_each_time else batch)
            optimizer.step()

    def ddp(name):
        return DDP(named(name), process_group=dist.new_group())

    fit(ddp("Unsharded"), lambda step: True)
    fit(ddp("WarmedUp"), lambda step: step < 20)
    fit(ddp("TwoAlike"), lambda step: rank < 2)
    fit(ddp("Constant"), lambda step: True, same_each_time=True)
    with checked_nccl.unchecked():
        fit(ddp("Meant"), lambda step: True)
    fit(fully_shard(named("Sharded"), mesh=init_device_mesh("cpu", (world,))), lambda step: True)
    finish()
    """
    job = run(TRAINING + source, 3)
    assert job.codes == [0, 0, 0], str(job)
    subjects = {r["text"].splitlines()[0].partition(" for ")[2] for r in job.reports}
    assert (len(job.reports), subjects) == (2, {"DDP model Unsharded", "an FSDP model"}), str(job)
    for report in job.reports:
        assert (report["kind"], report["help_codes"]) == ("misuse", ["shard_the_data"])
        assert line_of(job, ".square().mean().backward()") in report["text"]


@pytest.mark.parametrize("values", ["0", "1"])
def test_slots_that_share_memory_get_one_warning_for_each_line(run, values):
    source = """
    rank, world = start()
    own = torch.full((2,), 1.0 + rank)
    def fresh():
        return [torch.empty(2) for _ in range(world)]

    for turn in range(3):
        slots, flat = fresh(), torch.empty(6)
        dist.all_gather([slots[0]] * world if turn else slots, own)  # repeated
        dist.gather(own, [slots[0], slots[1], slots[1]] if rank == 2 else None, dst=2)  # rooted
        dist.all_gather([flat[:2], flat[4:], flat[3:5]] if rank == 1 else slots, own)  # overlapping
        dist.all_gather(list(flat.chunk(3)), own)
        dist.all_gather(list(flat.view(2, 3).unbind(1)), own)
        dist.all_gather([torch.empty(0)] * world, torch.empty(0))
        dist.scatter(own, [own.clone()] * world if rank == 0 else None)
        with checked_nccl.unchecked():
            dist.all_gather([slots[0]] * world, own)
    finish()
    """
    job = run(source, 3, CHECKED_NCCL_VALUES=values)
    assert job.codes == [0, 0, 0], str(job)
    expected = {
        "repeated": ([], "0 and 1"),
        "rooted": ([2], "1 and 2"),
        "overlapping": ([1], "1 and 2"),
    }
    assert len(job.reports) == len(expected), str(job)
    for name, (suspects, entries) in expected.items():
        (report,) = [each for each in job.reports if line_of(job, f"# {name}") in each["text"]]
        assert (report["kind"], report["severity"], report["suspects"]) == (
            "misuse",
            "warning",
            suspects,
        )
        assert f"entries {entries} " in report["text"]
        assert job.output(0).count(report["text"]) == 1
    assert "notice" not in job.output(0)


DROPPED = """
    rank, world = start(timeout_s=3)
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        store.wait(["sent1", "sent2"])
        for sender in (1, 2, 1, 2):
            dist.recv(got := torch.zeros(2), sender)
            assert got.tolist() == [sender] * 2
    else:
        message = torch.full((2,), float(rank))
        for _ in range(2):
            dist.isend(message, 0)  # blame
        store.set(f"sent{rank}", "")
    dist.barrier()
    finish()
"""


def test_an_isend_whose_handle_is_dropped_gets_one_warning(run, hosts):
    job = run(DROPPED, 3, hosts=hosts)
    report = job.report("misuse", mentions=["isend", "wait()"], told=[0])
    assert (job.codes, report["severity"]) == ([0, 0, 0], "warning")
    assert report["suspects"] in ([1], [2])


@pytest.mark.extended
def test_plain_gloo_fails_on_that(run):
    job = run(DROPPED, 3, BACKEND="gloo")
    assert job.codes[0] != 0 and "dist.recv" in job.output(0), str(job)


@pytest.mark.parametrize("backend", ["gloo", "checked_nccl"])
def test_a_handle_that_outlives_its_message_need_not_be_waited_for(run, backend):
    source = """
    rank, world = start()
    for _ in range(50):
        if rank == 0:
            work = dist.isend(torch.ones(2), 1)
        else:
            dist.recv(torch.zeros(2), 0)
        dist.barrier()
        work = None
    finish()
    """
    run(source, BACKEND=backend).assert_clean()
