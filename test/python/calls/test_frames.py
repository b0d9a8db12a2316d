"""What depends on how this Python lays out its frames, and on whether it has a GIL."""

import sys
import sysconfig
from collections.abc import Callable

import pytest
from jobs import Job

pytestmark = pytest.mark.interpreter
QUICK_EXIT = True

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
NEEDS_GIL = FREE_THREADED or not (3, 11) <= sys.version_info < (3, 16)

Run = Callable[..., Job]


def test_a_known_site_is_read_while_another_thread_keeps_the_gil(run: Run) -> None:
    """No bytecode runs between a list's steps. So the thread that asks for the GIL during the
    pause gets it just as torch lets it go for the call, and never gives it back.
    """
    source = """
        import ctypes, operator
        from functools import partial
        keeping, yielding = ctypes.PyDLL(None), ctypes.CDLL(None)
        def in_c(*steps):
            list(map(operator.methodcaller("__call__"), steps))

        rank, world = start(%d)
        out, into = os.pipe()
        wake = partial(yielding.read, out, ctypes.create_string_buffer(1), 1)
        keep = partial(keeping.sleep, 3600)
        threading.Thread(target=in_c, args=(wake, keep), daemon=True).start()
        time.sleep(0.3)
        for last in (False, True):
            pause = [partial(keeping.write, into, b"x", 1), partial(keeping.usleep, 500_000)]
            call = partial(dist.group.WORLD.allreduce, [torch.ones(1 + rank * last)])
            in_c(*pause * (rank * last), call)  # blame
            dist.barrier()
    """
    # torch's flight recorder takes the GIL for a stack of its own.
    job = run(source % (2 if NEEDS_GIL else 30), stuck=[1], TORCH_FR_BUFFER_SIZE="0")
    job.report("timeout" if NEEDS_GIL else "mismatch")


def test_a_site_is_the_stack_that_python_shows(run: Run) -> None:
    """Through each way to enter a frame, and again once Python has specialised the code."""
    job = run(
        """
        import asyncio, json, traceback
        def call():
            shown.append(traceback.extract_stack()); dist.all_reduce(torch.ones(1))
        class Made:
            def __init__(self, really):
                really and call()
            def __getitem__(self, really):
                really and call()
            @property
            def value(self):
                return [Made(self.really) for _ in range(1)]
        def generate(really):
            yield really and call()
        def delegate(really):
            yield from generate(really)
        async def awaited(really):
            really and call()
        async def awaiting(really):
            await awaited(really)
        def every_way(really):
            made = Made(really)
            made[really]
            made.really = really
            made.value
            for _ in delegate(really):
                pass
            sorted([really], key=lambda really: really and call())
            with pytest.raises(StopIteration):
                awaiting(really).send(None)

        rank, world = start()
        shown = []
        for turn in range(5000):
            every_way(turn in (0, 4999))
        sys.settrace(tracer := lambda *_: tracer)
        every_way(True)
        sys.settrace(None)

        trace = json.load(open(checked_nccl.save_trace()))
        seen = [trace["sites"][call["site"]] for call in trace["groups"][0]["calls"]]
        assert len(seen) == len(shown) == 18
        for ours, theirs in zip(seen, shown):
            ours = [(f["line"], f["function"]) for f in ours if f["file"].endswith("program.py")]
            assert ours == [(f.lineno, f.name) for f in theirs[::-1] if f.filename == __file__]
        finish()
    """,
        1,
    )
    job.assert_clean()


def test_fsdps_module_is_known_by_the_first_argument_of_its_frame(run: Run) -> None:
    run(f"""
        import json
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from checked_nccl._torch.training import fsdp
        asked, find = [], fsdp._of_fsdp2
        fsdp._of_fsdp2 = lambda *arguments: asked.append(1) or find(*arguments)

        rank, world = start()
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        for part in (*model, model):
            fully_shard(part, mesh=init_device_mesh("cpu", (world,)))
        for step in range(3):
            asked.clear()
            model(torch.ones(2, 2)).sum().backward()
        assert bool(asked) == {NEEDS_GIL}
        calls = json.load(open(checked_nccl.save_trace()))["groups"][0]["calls"]
        names = [call["purpose"] for call in calls if call["op"].startswith("reduce_scatter")]
        assert names == ["FSDP module 1 (FSDPLinear)", "FSDP module 0 (FSDPLinear)"] * 3, names
        finish()
    """).assert_clean()


def test_a_thread_is_not_in_the_blocks_that_it_was_started_in(run: Run) -> None:
    source = """
        import asyncio, json
        from concurrent.futures import ThreadPoolExecutor
        def labelled():
            with checked_nccl.label("own"):
                dist.barrier()
        start()
        pool = ThreadPoolExecutor(1)
        with checked_nccl.label("starter"):
            pool.submit(dist.barrier).result()
            asyncio.run(asyncio.to_thread(dist.barrier))
        pool.submit(labelled).result()
        pool.submit(dist.barrier).result()
        calls = json.load(open(checked_nccl.save_trace()))["groups"][0]["calls"]
        assert [call["label"] or "" for call in calls] == ["", "starter", "own", ""], calls
        finish()
    """
    run(source, 1).assert_clean()


@pytest.mark.skipif(not FREE_THREADED, reason="this Python always has a GIL")
def test_a_free_threaded_python_has_a_gil_from_the_first_checked_group(run: Run) -> None:
    job = run("""
        assert not sys._is_gil_enabled()
        rank, world = start()
        assert sys._is_gil_enabled()
        def reduce(group):
            for line in range(100):
                source = "\\n" * line + "dist.all_reduce(torch.ones(1), group=group)"
                with checked_nccl.label(str(line)):
                    exec(compile(source, f"made{line}.py", "exec"))
        threads = [threading.Thread(target=reduce, args=[dist.new_group()]) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        finish()
    """).assert_clean()
    assert "has been enabled to load module 'checked_nccl._C'" in job.output(0)
    assert "Traceback" not in job.output(0)


@pytest.mark.skipif(not FREE_THREADED, reason="this Python always has a GIL")
def test_no_checked_group_is_made_while_the_gil_is_forced_off(run: Run) -> None:
    job = run("start()", 1, loaded_with={"PYTHON_GIL": "0"})
    assert job.codes == [1], str(job)
    assert "checked_nccl needs the GIL" in job.output(0).splitlines()[-1]
