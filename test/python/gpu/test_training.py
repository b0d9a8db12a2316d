"""Training through torch's own NCCL backend."""

import pytest
from training.test_frameworks import check_framework, each_framework

pytestmark = pytest.mark.hardware

TRAINING = """
    from torch.distributed.fsdp import fully_shard

    rank, world = start()
    layers = [nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)]
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
    if os.environ["WRAPPER"] == "ddp":
        model = DDP(model)
    else:
        for part in (*layers, model):
            fully_shard(part)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    data, targets = torch.randn(world, 16, 8)[rank], torch.randn(world, 16, 4)[rank]
    losses = []
    for step in range(10):
        loss = nn.functional.mse_loss(model(data), targets)
        if os.getenv("PLANTED") and step == 3 and rank == 1:
            dist.all_reduce(loss.detach())  # blame
            wrong_result_used()
        loss.backward()  # blame
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    inner = getattr(dist.group.WORLD._get_backend(loss.device), "inner", None)
    assert inner is None or type(inner).__name__.startswith("ProcessGroupNCCL")
    assert loss.is_cuda and losses[-1] < 0.9 * losses[0]
    print("losses", losses)
    finish()
"""


def losses_in(job):
    return [output.partition("losses ")[2].split("\n")[0] for output in job.outputs]


@pytest.mark.training
@pytest.mark.parametrize("mode", ["named", "builtin"])
@pytest.mark.parametrize(("wrapper", "purpose"), [("ddp", "DDP model"), ("fsdp2", "FSDP module")])
def test_a_model_trains_as_on_nccl_and_a_planted_mismatch_is_reported(
    on_gpu, wrapper, purpose, mode
):
    plain, checked = (on_gpu(each, TRAINING, WRAPPER=wrapper) for each in ("plain", mode))
    for job in (plain, checked):
        job.wait().assert_clean()
    assert "cuda over nccl" in checked.output(0)
    assert losses_in(checked) == losses_in(plain)
    assert len(set(losses_in(plain)) - {""}) == 2

    planted = on_gpu(mode, TRAINING, WRAPPER=wrapper, PLANTED="1").wait()
    planted.report("mismatch", [], [purpose], told=[0, 1])
    assert set(planted.codes) <= {1, 70}, str(planted)


@each_framework
def test_a_framework_trains_alike_on_gpus(on_gpu, gpus, package, source):
    if gpus.count < 2:
        pytest.skip("it needs 2 GPUs")

    def run(source, builtin, **env):
        return on_gpu("builtin" if builtin else "plain", source, **env).wait()

    check_framework(run, package, source)
