"""DTensors along their replicated dimensions, and the modules that FSDP gathers."""

import pytest

from silent.common import TRAINING, by_model

QUICK_EXIT = True

MESHES = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
    )

    planted = bool(os.getenv("PLANTED"))
    device = torch.empty(0).device.type
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("copies", "shards"))

    def hybrid(name):
        model = named(name, nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)
        return model, torch.optim.AdamW(model.parameters())

    model, optimizer = hybrid("Hybrid")
    for step in train(model, optimizer, 8):
        model[0].weight.to_local().data[1, 1] += planted and (rank, step) == (3, 5)
    if not planted and os.environ["BACKEND"] == "checked_nccl":
        checked_nccl.check_replicas(model)

    model = named("Skipping", nn.Linear(4, 6), nn.Linear(6, 2))
    optimizer = torch.optim.SGD(fully_shard(model, mesh=mesh).parameters(), lr=0.1)
    for step, batch in batches(17):
        backward(model, batch)
        if not (planted and (rank, step) == (2, 8)):
            optimizer.step()

    model = named("Parallel", nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4))
    plan = {
        "0": SequenceParallel(sequence_dim=0),
        "1": ColwiseParallel(input_layouts=Shard(0)),
        "2": RowwiseParallel(),
    }
    parallelize_module(model, mesh["shards"], plan)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in train(model, optimizer, 4):
        model[0].weight.to_local().data[0] += planted and (rank, step) == (1, 2)
    finish()
"""


def check_meshes(run, plain):
    run(TRAINING + MESHES, 4).assert_clean()
    plain(TRAINING + MESHES, 4).assert_clean()
    job = run(TRAINING + MESHES, 4, PLANTED="1")
    reports = by_model(job)
    expected = {
        "Hybrid": ("mesh_copies", [[1], [3]], "0.weight differs by up to 1\n"),
        "Skipping": ("mesh_copies", [[0], [2]], "steps on rank 2"),
        "Parallel": ("mesh_shards", [[0], [1]], "0.weight differs by"),
    }
    assert set(reports) == set(expected), str(job)
    for name, (group, classes, words) in expected.items():
        report = reports[name]
        assert (report["group"], [row["ranks"] for row in report["absent"]]) == (group, classes)
        assert words in report["text"], report["text"]
        assert report["text"] in job.output(classes[0][0])


def test_a_dtensor_is_compared_along_its_replicated_dimensions(run):
    check_meshes(run, lambda *args: run(*args, BACKEND="gloo"))


LAYERS = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    device = torch.empty(0).device

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(3))
            self.head = nn.Linear(4, 1)

        def forward(self, x, dropped=None):
            for index, layer in enumerate(self.layers):
                x = x if index == dropped else layer(x)
            return self.head(x)

    def sharded():
        model = Stack()
        if os.environ["FSDP"] == "2":
            for part in (*model.layers, model):
                fully_shard(part, mesh=init_device_mesh(device.type, (world,)))
            return model
        wraps = torch.distributed.fsdp.wrap.ModuleWrapPolicy([nn.Sequential])
        own = os.environ["FSDP"] != "1"
        return FullyShardedDataParallel(
            model, auto_wrap_policy=wraps, device_id=device, use_orig_params=own
        )

    models = [sharded(), sharded()]
    for step, batch in batches(3):
        for model in models:
            model(batch, step).sum().backward()
    if os.environ["FAULT"] == "layer":
        models[0](batch, 1 if rank == 1 else 2)  # layer
    elif os.environ["FAULT"] == "model":
        models[rank == 1](batch)  # model
    else:
        sys.exit(finish())
    wrong_result_used()
"""

SAID = {"layer": ["module layers.1 (", "module layers.2 ("], "model": ["module (root)#2 ("]}


def check_layers(run, version, fault):
    job = run(TRAINING + LAYERS, 3, FSDP=version, FAULT=fault)
    report = job.report("mismatch", [1], ["differs in FSDP module", *SAID[fault]], told=[0, 1, 2])
    assert report["help_codes"][-1] == "same_modules"


@pytest.mark.parametrize(
    ("version", "fault"), [("1", "layer"), ("1 with its own parameters", "layer"), ("2", "model")]
)
def test_ranks_that_gather_different_modules_are_stopped(run, version, fault):
    check_layers(run, version, fault)


@pytest.mark.extended
@pytest.mark.parametrize("backend", ["gloo", "checked_nccl"])
@pytest.mark.parametrize("version", ["1", "2"])
def test_ranks_that_drop_the_same_layers_are_left_alone(run, version, backend):
    run(TRAINING + LAYERS, FSDP=version, FAULT="", BACKEND=backend).assert_clean()
