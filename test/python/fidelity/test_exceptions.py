"""Which exceptions count as a rank's crash, and a program's own signal handlers."""

import sys
import textwrap

import pytest
from jobs import PRELUDE, python, reports_in

from checked_nccl._handlers import is_handled

HANDLERS = {
    "except KeyError:\n    ask()": True,
    "except KeyError as error:\n    ask()\n    return error": True,
    "except KeyError:\n    for _ in range(2):\n        ask()": True,
    "except KeyError:\n    with open(sys.executable, 'rb'):\n        ask()": True,
    "except KeyError:\n    ask()\n    sys.exit(0)": True,
    "except KeyError:\n    ask()\n    sys.exit()": True,
    "except KeyError:\n    ask()\n    sys.exit(1)": False,
    "except KeyError:\n    ask()\n    raise": False,
    "except KeyError as error:\n    ask()\n    raise error": False,
    "except KeyError as error:\n    ask()\n    raise ValueError from error": False,
    "except KeyError:\n    ask()\n    if sys.argv:\n        raise": False,
    "except ValueError:\n    pass\nfinally:\n    ask()": False,
    "finally:\n    ask()": False,
}


@pytest.mark.parametrize("handler", HANDLERS)
def test_a_handler_that_goes_on_is_told_from_one_that_passes_the_error_on(handler):
    answers = set()
    scope = {"sys": sys, "ask": lambda: answers.add(is_handled(sys.exc_info()[1]))}
    exec("def main():\n" + textwrap.indent("try:\n    {}[0]\n" + handler, "    "), scope)
    try:
        scope["main"]()
    except (KeyError, ValueError, SystemExit):
        assert "raise" in handler or "exit" in handler or "finally" in handler
    assert answers == {HANDLERS[handler]}


def test_an_exception_that_closed_a_group_and_was_caught_is_not_blamed_later(run):
    job = run("""
        rank, world = start()
        group = dist.new_group()
        with pytest.raises(KeyError):
            try:
                raise KeyError("long ago")
            finally:
                dist.destroy_process_group(group)
        if rank == 0:
            dist.barrier()  # blame
    """)
    assert "long ago" not in job.report("skipped", told=[0])["text"]


def test_a_rank_that_has_given_up_on_a_call_does_not_wait_for_it_as_it_leaves(run):
    job = run(
        """
        rank, world = start()
        time.sleep(3600 * rank)
        try:
            dist.all_reduce(torch.ones(1), async_op=True).wait(timedelta(seconds=0.2))
        except RuntimeError:
            finish()
        """,
        stuck=[1],
    )
    assert job.codes[0] == 0, str(job)


CHILDREN = """
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

def main(rank):
    global pool
    store = dist.FileStore("store", 2)
    dist.init_process_group("checked_nccl", store=store, rank=rank, world_size=2)
    pool = ThreadPoolExecutor(2)
    pool.submit(int).result()
    if rank == 1:
        raise OSError("disk full")
    dist.barrier()

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    children = [context.Process(target=main, args=(rank,)) for rank in range(2)]
    [child.start() for child in children]
    [child.join() for child in children]
"""


@pytest.mark.parametrize(
    "method", ["fork", pytest.param("spawn", marks=[pytest.mark.full_only, pytest.mark.extended])]
)
def test_a_childs_exception_reaches_its_peers_beside_an_idle_pool(tmp_path, method):
    (tmp_path / "main.py").write_text(PRELUDE + CHILDREN)
    done = python("main.py", method, cwd=tmp_path, CHECKED_NCCL_REPORT_DIR="reports")
    (report,) = reports_in(tmp_path / "reports")
    assert (report["kind"], report["suspects"]) == ("rank_lost", [1]), done.stdout
    assert "OSError: disk full" in report["text"]


def test_a_signal_handler_runs_once_and_after_the_call(on_both):
    program = """
        import asyncio
        rank, world = start()
        side = dist.new_group(backend="gloo")
        total, seen = torch.ones(1), []

        def reduce(number):
            def signal_then_release():
                time.sleep(0.2)
                os.kill(os.getpid(), number)
                time.sleep(0.3)
                dist.barrier(side)

            total.fill_(1)
            dist.barrier(side) if rank else threading.Thread(target=signal_then_release).start()
            dist.all_reduce(total)

        async def in_a_loop():
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, seen.append, "loop")
            reduce(signal.SIGINT)
            await asyncio.sleep(0.1)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: seen.append(total.item()))
            reduce(number)
        asyncio.run(in_a_loop())
        assert seen == [2, 2, "loop"] * (rank == 0), seen
        finish()
    """
    on_both(program, QUICK_EXIT="1")
