"""Replicas and FSDP's modules, with CUDA tensors."""

import pytest
from silent.common import TRAINING, by_model
from silent.test_drift import DRIFTING
from silent.test_meshes import check_layers, check_meshes

pytestmark = pytest.mark.hardware

HELD = """
    pair = dist.new_group([0, 1])
    store = dist.distributed_c10d._get_default_store()
    dist.all_reduce(torch.ones(1))
    if rank == 2:
        store.wait(["trained0", "trained1"])
        dist.all_reduce(torch.ones(1))
    else:
        model = DDP(named("Net", nn.Linear(4, 300), nn.Linear(300, 1)), process_group=pair)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        list(train(model, optimizer, 11))  # DDP times its first ten steps, and waits for that.
        model.module[0].weight.data[9].add_(rank).mul_(1)
        dist.all_reduce(torch.ones(1))  # The stream stands still until rank 2 has made this call.
        held = torch.cuda.current_stream().record_event()
        torch.cuda.set_sync_debug_mode("error")
        list(train(model, optimizer, 22))
        torch.cuda.set_sync_debug_mode("default")
        assert not held.query()
        store.set(f"trained{rank}", "")
    torch.cuda.synchronize()
    finish()
"""


def test_steps_are_sampled_while_the_gpu_stands_still(on_gpu):
    job = on_gpu("named", TRAINING + HELD, 3).wait()
    text = by_model(job)["Net"]["text"]
    assert "after step 15\n" in text and "last seen equal after step 7" in text


def test_a_gpu_sums_as_the_cpu_does_and_copies_no_tensor(on_gpu):
    source = """
    rank, world = start()
    generator = torch.Generator("cpu").manual_seed(0)
    base = 50 * torch.randn(700, 1000, generator=generator, device="cpu")
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.bool]
    tensors = [base.to(dtype) for dtype in dtypes] + [base.t(), base[0, :3], base[:0]]
    own = [tensor.to("cuda" if rank else "cpu", copy=True) for tensor in tensors]
    checked_nccl.check_replicas(own)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    own[1][350, 500] = 8 * rank
    with pytest.raises(checked_nccl.CollectiveError, match="tensor 1 differs .* up to 8 apart"):
        checked_nccl.check_replicas(own[:4])
    # ATen's sum takes up to 0.7 MB here, to join its blocks. A copy would take 1.4 MB or more.
    assert torch.cuda.max_memory_allocated() - before < 2**20
    finish()
    """
    job = on_gpu("builtin", source).wait()
    assert job.codes == [0, 0], str(job)


def test_a_step_that_is_captured_into_a_graph_is_not_sampled(on_gpu):
    source = """
    model, optimizer = wrapped("Net")
    list(train(model, optimizer, 3))
    backward(model, torch.rand(3, 4) + rank)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    graph.replay()
    model.module[2].bias.data += rank
    list(train(model, optimizer, 4))
    finish()
    """
    text = by_model(on_gpu("named", TRAINING + source).wait())["Net"]["text"]
    assert "last seen equal after step 1\n" in text


def test_as_an_error_it_stops_every_rank(on_gpu):
    job = on_gpu("builtin", TRAINING + DRIFTING, 3, CHECKED_NCCL_REPLICAS="error").wait()
    job.report("divergence", [1], ["2.bias"], told=[0, 1, 2])
    assert job.codes == [1, 1, 1], str(job)


def test_dtensors_are_compared(on_gpu):
    def on(mode):
        return lambda *args, **env: on_gpu(mode, *args, QUICK_EXIT="1", **env).wait()

    check_meshes(on("builtin"), on("plain"))


def test_fsdp1_is_stopped_before_it_mixes_shards(on_gpu):
    check_layers(lambda *args, **env: on_gpu("named", *args, **env).wait(), "1", "layer")
