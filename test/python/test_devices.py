"""Cases with the device as a parameter. scripts/test-gpu runs those for CUDA."""

import subprocess
import sys

import pytest
from jobs import CASES
from test_cases import grade, read_case

# The rest lean on Gloo: its ops, its tags, or a call that blocks its thread.
PORTABLE = [
    "faulty/shape_differs",
    "faulty/dtype_differs_same_size",
    "faulty/op_differs",
    "faulty/reduction_differs",
    "faulty/root_differs",
    "faulty/splits_disagree",
    "faulty/mismatch_in_subgroup",
    "faulty/exit_zero_early",
    "faulty/killed_middle_rank",
    "faulty/two_groups_opposite_order",
    "faulty/ddp_no_sync_on_one_rank",
    "faulty/ddp_unused_on_one_rank",
    "faulty/fsdp_conditional_module",
    "faulty/nan_from_one_rank",
    "faulty/half_sum_overflows",
    "healthy/async_collectives",
    "healthy/overlapping_subgroups",
    "healthy/slow_rank",
    "healthy/destroy_and_reinit",
    "healthy/unawaited_all_reduce_at_exit",
    "healthy/harmless_non_finite_values",
    "healthy/ddp_options",
    "healthy/tensor_parallel_2d_mesh",
]


@pytest.fixture(scope="session")
def gpus():
    """Counted in another process, since ranks are forked and CUDA does not survive that."""
    count = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    return int(subprocess.check_output([sys.executable, "-c", count], timeout=120))


@pytest.fixture(params=["cpu", "cuda"])
def on_device(request, launch, gpus):
    """Start a job whose tensors are on the device, by name or as the builtin backend."""
    if request.param == "cuda" and not gpus:
        pytest.skip("there is no GPU")

    def start(script, ranks=2, *, builtin=False, **env):
        env |= {"DEVICE": request.param, "GPUS": str(gpus)}
        if builtin and request.param == "cuda":
            env["BACKEND"] = "nccl"
        return launch(script, ranks, builtin=builtin, **env)

    start.device = request.param
    return start


@pytest.mark.parametrize("name", PORTABLE)
def test_case_on_device(on_device, name):
    path = CASES / f"{name}.py"
    case = read_case(path)
    on_gpu = on_device.device == "cuda"
    job = on_device(path, case["ranks"], builtin=on_gpu and "ddp" in name, **case.get("env", {}))
    grade(job, case, on_gpu=on_gpu)


@pytest.mark.parametrize("builtin", [False, True], ids=["named", "builtin"])
def test_batches_splits_and_barriers(on_device, builtin):
    job = on_device(
        """
        rank, world = start(bind=True)
        incoming = torch.empty(1000)
        ops = [
            dist.P2POp(dist.isend, torch.full((1000,), float(rank)), 1 - rank),
            dist.P2POp(dist.irecv, incoming, 1 - rank),
        ]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        assert incoming.eq(1 - rank).all()

        groups = [dist.new_group([0, 1])]
        if incoming.is_cuda:
            groups.append(dist.split_group(split_ranks=[[0, 1]]))
            assert dist.group.WORLD._get_backend(incoming.device)._comm_ptr()
            total = torch.ones(4)
            dist.all_reduce(total, dist._make_nccl_premul_sum(0.25))
            assert total.eq(0.5).all()
            parts = [torch.empty(1), torch.empty(2)]
            dist.all_gather(parts, torch.ones(1 + rank))
            assert torch.cat(parts).eq(1).all()
            torch.cuda._sleep(10**8)
            slept = torch.cuda.current_stream().record_event()
            dist.barrier()
            assert slept.query()
        dist.all_reduce(torch.ones(1 + rank), group=groups[-1])  # blame
        wrong_result_used()
        """,
        builtin=builtin,
    )
    job.wait().report("mismatch", mentions=["shape"], told=[0, 1])


def test_a_graph_is_captured_and_replayed(on_device):
    if on_device.device != "cuda":
        pytest.skip("only CUDA has graphs")
    on_device(
        """
        rank, world = start()
        total = torch.ones(4)
        dist.all_reduce(torch.ones(1))
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(total)
            dist.all_reduce(total, async_op=True).wait()
            time.sleep(0.5)
        graph.replay()
        graph.replay()
        assert total.eq(16).all()
        del graph
        finish()
        """
    ).wait().assert_clean()


def test_two_ranks_on_one_gpu_are_told_so(on_device):
    if on_device.device != "cuda":
        pytest.skip("ranks may share a CPU")
    job = on_device(
        """
        os.environ["LOCAL_RANK"] = "0"
        dist.init_process_group("checked_nccl")
        dist.all_reduce(torch.ones(1, device="cuda:0"))
        """
    )
    job.wait().report("invalid_call", mentions=["uses the same GPU as rank"], told=[0, 1])
