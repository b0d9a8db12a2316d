"""`checked-nccl status` on a job whose GPU waits."""

import pytest
from tools.command import line_of, status_when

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


@pytest.mark.parametrize(
    "step", ["dist.all_reduce(total)", "model(total).sum().backward()"], ids=["plain", "ddp"]
)
def test_a_straggler_whose_calls_are_predicted(on_gpu, tmp_path, step):
    source = f"""
        rank, world = start()
        model = DDP(nn.Sequential(*[nn.Linear(64, 64) for _ in range(4)]), bucket_cap_mb=0.01)
        total = torch.zeros(2, 64)
        for step in range(10_000):
            time.sleep(0.3 * rank * (step > 10))
            {step}  # waits
            total.sum().item()
    """
    job = on_gpu("named", source, hosts=2)
    found = status_when(lambda found: found["stragglers"], job.pids[0], tmp_path)
    named = [(each["ranks"], each["place"]) for each in found["stragglers"]]
    assert named == [([1], line_of(job.script, "waits"))]
