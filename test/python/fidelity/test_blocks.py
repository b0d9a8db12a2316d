"""`label`, `unchecked` and `check_values` among tasks, generators and compiled code."""

import asyncio
import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import checked_nccl

QUICK_EXIT = True


def labels(folder):
    trace = json.loads(Path(checked_nccl.save_trace(str(folder))).read_text())
    return [call["label"] or "" for call in trace["groups"][0]["calls"]]


def call():
    dist.all_reduce(torch.ones(1))


@pytest.mark.checked_ranks(1)
def test_a_label_follows_its_task(tmp_path):
    async def task(name, turns):
        with checked_nccl.label(name):
            for _ in range(turns):
                await asyncio.sleep(0)
            call()
        call()

    async def main():
        with checked_nccl.label("outer"):
            tasks = asyncio.gather(task("a", 1), task("b", 3))
        call()
        await tasks
        with checked_nccl.label("thread"):
            await asyncio.to_thread(call)

    asyncio.run(main())
    call()
    assert labels(tmp_path) == ["", "outer/a", "outer", "outer/b", "outer", "thread", ""]


@pytest.mark.checked_ranks(1)
def test_the_blocks_of_generators_may_end_in_any_order(tmp_path):
    def holding(name):
        with checked_nccl.label(name):
            yield

    first, second = holding("a"), holding("b")
    for step in [first, second, first, second]:
        next(step, None)
        call()
    assert labels(tmp_path) == ["a", "a/b", "b", ""]


@pytest.mark.checked_ranks(2)
def test_labels_are_not_compared_in_the_callback_of_an_unchecked_group():
    side = dist.new_group(backend="gloo")
    with checked_nccl.label("step"):
        if dist.get_rank() == 1:
            dist.barrier()
        future = dist.all_reduce(torch.ones(1), group=side, async_op=True).get_future()
        if dist.get_rank() == 1:
            future.wait()  # So its callback runs on this thread, and rank 0's on Gloo's.
        total = future.then(lambda _: dist.all_reduce(future.value()[0]))
        if dist.get_rank() == 0:
            dist.barrier()
        total.wait()
    assert future.value()[0].item() == 4


@pytest.mark.parametrize(
    ("block", "tensor", "kind"),
    [
        ("unchecked()", "torch.ones(2, dtype=[torch.int32, torch.float32][rank])", "mismatch"),
        ("check_values(finite=False)", "torch.ones(2) / rank", "bad_value"),
    ],
    ids=["unchecked", "check_values"],
)
def test_one_tasks_block_does_not_excuse_anothers_call(run, block, tensor, kind):
    program = f"""
        import asyncio
        rank, world = start()

        async def excused():
            with checked_nccl.{block}:
                await asyncio.sleep(60)

        async def main():
            other = asyncio.create_task(excused())
            await asyncio.sleep(0)
            dist.all_reduce({tensor})  # blame
            wrong_result_used()

        asyncio.run(main())
    """
    run(program, CHECKED_NCCL_VALUES="1").report(kind)


COMPILERS = ["aot_eager", pytest.param("eager", marks=pytest.mark.full_only)]


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.checked_ranks(2)
def test_blocks_apply_inside_a_full_graph(tmp_path, compiler):
    @torch.compile(fullgraph=True, backend=compiler)
    def step(value, odd):
        value = value * 2
        with checked_nccl.label("inner"), checked_nccl.check_values():
            dist.all_reduce(value)
        with checked_nccl.unchecked():
            dist.all_reduce(odd)
        dist.all_reduce(value)
        return value

    odd = torch.zeros(2, dtype=[torch.int32, torch.float32][dist.get_rank()])
    assert step(torch.ones(2), odd).tolist() == [8, 8]
    with checked_nccl.label("outer"):
        step(torch.ones(2), odd)
    call()
    assert labels(tmp_path) == ["inner", "", "", "outer/inner", "outer", "outer", ""]


@pytest.mark.full_only
@pytest.mark.skipif(torch.__version__ < "2.10", reason="its Inductor cannot be told the order")
@pytest.mark.checked_ranks(1, timeout=120)
def test_inductor_keeps_calls_in_their_blocks_and_its_files_out_of_their_sites(tmp_path):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "cache")

    @torch.compile(fullgraph=True, options={"cpp.vec_isa_ok": False})  # Probing the CPU is slow.
    def step(first, second, third):
        with checked_nccl.label("x"):
            dist.all_reduce(first)
            with checked_nccl.label("y"):
                dist.all_reduce(second)
        dist.all_reduce(third)

    step(torch.ones(1), torch.ones(1), torch.ones(1))
    assert labels(tmp_path) == ["x", "x/y", ""]
    assert list(tmp_path.glob("cache/??/*.py"))
    assert str(tmp_path) not in Path(checked_nccl.save_trace(str(tmp_path))).read_text()


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.checked_ranks(1)
def test_a_compiled_block_survives_a_graph_break_and_ends_with_an_exception(tmp_path, compiler):
    @torch.compile(backend=compiler)
    def broken(value):
        with checked_nccl.label("broken"):
            dist.all_reduce(value)
            torch._dynamo.graph_break()
            dist.all_reduce(value)

    @torch.compile(fullgraph=True, backend=compiler)
    def failing(value, index):
        with checked_nccl.label("failing"):
            dist.all_reduce(value)
            return value[index]

    broken(torch.ones(1))
    with pytest.raises(IndexError) as caught:
        failing(torch.ones(1), torch.tensor([5]))
    call()
    assert labels(tmp_path) == ["broken", "broken", "failing", ""], caught


@pytest.mark.full_only
@pytest.mark.checked_ranks(2)
def test_labels_and_lists_past_their_limits_are_refused_at_the_call():
    tensors = [torch.ones(1)] * 100_001
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="100001 tensors, and the limit is 100000"):
            dist.all_reduce_coalesced(tensors)
        refused = pytest.raises(ValueError, match=r"16385 bytes long.* the limit is 16384")
        with checked_nccl.label("x" * 16384), checked_nccl.label(""), refused:
            call()
    with checked_nccl.label("x" * 16384):
        call()
