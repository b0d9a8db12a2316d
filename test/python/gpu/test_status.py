"""`checked-nccl status` on a job whose GPU waits."""

import pytest
from tools.command import line_of, status_when
from tools.test_explain import explain

pytestmark = [pytest.mark.training, pytest.mark.full_only]


def test_a_rank_that_is_blocked_behind_its_gpu(on_gpu, tmp_path):
    source = """
        rank, world = start()
        total = torch.ones(1)
        for step in range(21):
            if (rank, step) == (1, 20):
                time.sleep(600)  # late
            dist.all_reduce(total)  # waits
            print("launched", step)
            total.item()
    """
    job = on_gpu("named", source, hosts=2).until_printed("launched 20")
    late = line_of(job.script, "late")
    found = status_when(
        lambda found: found["held_up_by"] == [1] and late in found["text"], job.pids[0], tmp_path
    )
    (row,) = [row for row in found["rows"] if row["ranks"] == [0]]
    assert (row["op"], row["seq"], row["waits_for"]) == ("all_reduce", 21, [1])
    assert "GPU" in row["state"]
    assert line_of(job.script, "waits") in found["text"]


def test_a_gpu_that_is_stuck_between_two_calls(on_gpu, tmp_path):
    source = """
        start()
        total = torch.ones(1)
        for step in range(3):
            dist.all_reduce(total)  # before
            total.mul_(1)
            dist.all_reduce(total)  # after
        print("launched")
        total.item()
    """
    job = on_gpu("named", source, SOFTGPU_FAULT="hang 1 5").until_printed("launched")
    found = status_when(lambda found: found["held_up_by"] == [1], job.pids[0], tmp_path)
    row = found["rows"][0]
    assert (row["ranks"], row["state_code"], row["seq"]) == ([1], "gpu_not_there", 6)
    for part in ("cuda:1", line_of(job.script, "before"), line_of(job.script, "after")):
        assert part in row["gpu_work"]


STEPS = {
    "blocking": "dist.all_reduce(total)",
    "async": "dist.all_reduce(total, async_op=True).wait()",
    "ddp": "model(total).sum().backward()",
}
DELAYS = {"host": "time.sleep(delay)", "gpu": "torch.cuda._sleep(int(1e9 * delay))"}


@pytest.mark.parametrize("late", DELAYS)
@pytest.mark.parametrize(("step", "hosts"), [("blocking", 1), *((step, 2) for step in STEPS)])
def test_a_slow_gpu_is_told_from_a_slow_host(on_gpu, tmp_path, late, step, hosts):
    source = f"""
        rank, world = start()
        model = DDP(nn.Sequential(*[nn.Linear(64, 64) for _ in range(4)]), bucket_cap_mb=0.01)
        total = torch.zeros(2, 64)
        for step in range(10_000):
            delay = 0.3 * rank * (step > 10)
            {DELAYS[late]}
            {STEPS[step]}  # waits
            total.sum().item()
    """
    job = on_gpu("named", source, hosts=hosts)
    found = status_when(lambda found: found["stragglers"], job.pids[0], tmp_path)
    named = [(each["ranks"], each["place"], each["gpu"]) for each in found["stragglers"]]
    assert named == [([1], line_of(job.script, "waits"), late == "gpu")]


def test_explain_names_a_slow_gpu_of_a_pipeline_and_not_its_heavy_stage(on_gpu, tmp_path):
    source = """
        rank, world = start()
        stage, _ = dist.new_subgroups(2)
        x = torch.ones(4)
        for step in range(30):
            if rank >= 2:
                dist.recv(x, rank - 2)
                torch.cuda._sleep(50_000_000)
            for _ in range(20):
                x.mul_(1)
            if rank < 2:
                dist.send(x, rank + 2)
            dist.all_reduce(x, group=stage)
            dist.all_reduce(x.zero_())
            x.sum().item()
        finish()
    """
    job = on_gpu("named", source, 4, SOFTGPU_FAULT="slow 3 1", CHECKED_NCCL_TRACE="1")
    job.wait().assert_clean()
    lines = [line for line in explain(job.folder / "reports").splitlines() if "straggler" in line]
    assert [line.partition(" for ")[2].partition(",")[0] for line in lines] == ["the GPU of rank 3"]
