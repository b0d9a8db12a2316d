"""Faults under DDP, FSDP2 and DeviceMesh are told in the user's words."""

import pytest
from jobs import CASES, ROOT

QUICK_EXIT = True

EXAMPLES = {
    "own_reducer.py": (3, "mismatch", [1], ["[20]", "in send_bucket", "in on_gradient"]),
    "unused_parameters.py": (
        3,
        "skipped",
        [2],
        [
            "DDP model Detector, step 2, bucket 0",
            "on rank 2",
            "boxes.weight, boxes.bias",
            "optimizer",
        ],
    ),
    "dies_in_backward.py": (3, "rank_lost", [1], ["raised RuntimeError", "in backward"]),
    "local_plateau.py": (3, "divergence", [1], ["lr is 0.1 on rank 0, 0.05 on rank 1"]),
    "many_forwards.py": (3, "skipped", [1], ["got no gradient: enter.weight, enter.bias"]),
    "many_forwards.py --find-unused": (
        3,
        "skipped",
        [0, 1, 2],
        ["marked ready twice: enter.", "one forward pass for each backward", "step 1"],
    ),
    "last_epoch_metrics.py": (4, "mismatch", [3], ["in log_metrics", "in log_counts"]),
    "last_epoch_metrics.py --fault repeated": (4, "mismatch", [0], ["in log_metrics"]),
    "last_epoch_metrics.py --fault exit": (4, "skipped", [2, 3], ["in log_metrics"]),
}


def example(command):
    name, *arguments = command.split()
    return f"""
        import runpy
        sys.path.insert(0, {str(ROOT / "examples")!r})
        sys.argv[1:] = {arguments!r}
        runpy.run_path({str(ROOT / "examples" / name)!r})
    """


@pytest.mark.parametrize("command", EXAMPLES)
def test_an_example_ends_in_its_report_and_its_twin_in_none(run, command):
    ranks, kind, suspects, mentions = EXAMPLES[command]
    job = run(example(command), ranks)
    job.report(kind, suspects, mentions, told=[0])
    assert "epoch 3" not in job.output(0) or "repeated" in command
    joins = "many_forwards" in command
    run(example(command + " --fixed"), ranks).assert_clean(gaps=["local_step"] * joins)


def test_the_demo_is_silently_wrong_on_plain_gloo(run):
    output = run(example("last_epoch_metrics.py --backend gloo"), 4).output(0)
    assert "epoch 2: loss 0.5, accuracy 80\nepoch 3: " in output
    assert "epoch 3: loss 0.5, accuracy 80" not in output


@pytest.mark.parametrize(
    ("case", "mentions"),
    [
        ("ddp_uneven_batches", ["3 on ranks 1-2, 4 on rank 0", "Join", "drop_last", "step 4"]),
        ("ddp_nan_step_dropped", ["rank 1 dropped a step"]),
        ("ddp_no_sync_on_one_rank", ["rank 1 stayed in no_sync()"]),
        ("ddp_validation_on_rank0_only", ["Only rank 0 ran Sequential", "model.module("]),
        ("ddp_models_differ", ["weight float32[5, 4] on ranks 0-1", "float32[4, 4] on rank 2"]),
        ("ddp_many_forwards_uneven_chunks", ["different numbers of batches"]),
        ("fsdp_conditional_module", ["FSDP module vision", "FSDP module text"]),
    ],
)
def test_each_cause_gets_its_own_help(run, case, mentions):
    report = run(CASES / f"faulty/{case}.py", 3).report("mismatch|skipped", mentions=mentions)
    assert len(report["helps"]) == 1


def test_a_fault_that_is_not_ddps_gets_no_help_about_ddp(run):
    report = run("""
        rank, world = start()
        model = DDP(nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        dist.all_reduce(torch.ones(1 + rank))  # blame
    """).report("mismatch", [])
    assert [call["purpose"] for call in report["calls"]] == ["", ""]
    assert report["helps"] == [
        "Pad or resize the tensors so that every rank passes the same shape."
    ]


SIDE = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.side = nn.Linear(2, 2), nn.Linear(2, 2)
        def forward(self, batch):
            return self.main(batch).sum(), self.side(batch).sum()
    rank, world = start()
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    main, side = model(torch.ones(2))
"""


def test_an_unfinished_reduction_is_caught_at_world_size_one(run):
    source = """
    before = model.module.main.weight.clone()
    main.backward()
    with pytest.raises(checked_nccl.CollectiveError):
        optimizer.step()  # blame
    assert model.module.main.weight.equal(before)
    """
    job = run(SIDE + source, 1)
    job.report("skipped", [0], ["side.weight, side.bias"])
    assert job.codes == [0], str(job)


def test_unused_parameters_are_named_when_the_next_call_finds_the_fault(run):
    source = """
    (main if rank == 2 else main + side).backward()  # blame
    dist.all_reduce(main.detach())  # blame
    """
    run(SIDE + source, 3).report("mismatch", [2], ["on rank 2", "side.weight, side.bias"])


def test_a_backward_pass_in_parts_is_no_fault(run):
    source = """
    other = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1)
    main.backward()
    other.step()
    side.backward()
    optimizer.step()
    finish()
    """
    run(SIDE + source).assert_clean()


def test_the_model_that_is_reducing_is_the_one_named(run):
    run("""
        class Generator(nn.Linear): pass
        class Critic(nn.Linear): pass
        rank, world = start()
        generator, critic = DDP(Generator(2, 3)), DDP(Critic(3, 1))
        fake = generator(torch.ones(2))
        critic(fake.detach() if rank else fake).sum().backward()
        dist.barrier()
    """).report("mismatch", [], ["DDP model Generator, step 1, bucket 0"])


def test_a_compiled_ddp_model_trains_as_it_does_unchecked(run):
    source = """
        rank, world = start()
        graphs = []
        def count(graph, inputs):
            graphs.append(graph)
            return graph
        model = torch.compile(DDP(nn.Sequential(nn.Linear(2, 2), nn.Tanh())), backend=count)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            model(torch.full((2,), rank + 1.0)).sum().backward()
            torch.compile(optimizer.step, backend=count)()
        print("result", len(graphs), [p.tolist() for p in model.parameters()])
        finish()
    """
    checked, plain = (
        run(source, BACKEND=backend).assert_clean().output(1).partition("result")[2]
        for backend in ("checked_nccl", "gloo")
    )
    assert checked == plain != ""


def test_a_mesh_dimension_is_named(run):
    run(
        """
        from torch.distributed.device_mesh import init_device_mesh
        rank, world = start()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        dist.all_reduce(torch.ones(1 + (rank == 3)), group=mesh.get_group("tp"))  # blame
        dist.barrier()
        """,
        4,
    ).report("mismatch", [], ['group "mesh_tp" is ranks 2-3'], told=[0, 1, 2, 3])


def test_autograd_collectives_work_under_our_name(run):
    run("""
        from torch.distributed.nn import functional
        rank, world = start()
        for collective, expected in [
            (functional.all_reduce, 2),
            (lambda x: sum(functional.all_gather(x)), 2),
            (lambda x: functional.broadcast(x, 0), 2 - 2 * rank),
            (lambda x: sum(functional.all_to_all([torch.empty(2), torch.empty(2)], [x, x])), 2),
        ]:
            value = torch.ones(2, requires_grad=True)
            collective(value).sum().backward()
            assert value.grad.eq(expected).all()
        finish()
    """).assert_clean()


def test_a_model_that_has_gone_out_of_scope_still_explains_uneven_batches(run):
    run("""
        import gc
        rank, world = start()

        def train():
            model = DDP(nn.Linear(2, 1))
            for batch in range(3 + rank):
                model(torch.rand(2)).sum().backward()

        train()
        gc.collect()
        finish()
    """).report("skipped", mentions=["different numbers of batches", "3 on rank 0, 4 on rank 1"])
