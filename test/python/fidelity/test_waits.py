"""Waits that do not block in the checker end in an explanation too, and never in a false one."""

import os
import signal

import pytest

pytestmark = pytest.mark.full_only

QUICK_EXIT = True

CALLS = """
    from concurrent.futures import ThreadPoolExecutor
    rank, world = start(TIMEOUT)

    def reduce():
        return dist.all_reduce(torch.ones(1), async_op=True)

    def recvs(count):
        return [dist.irecv(torch.ones(1), 1 - rank, tag=tag) for tag in range(count)]

    def poll(work):
        while not work.is_completed():
            time.sleep(0.01)
"""


def program(text, timeout_s=600):
    return CALLS.replace("TIMEOUT", str(timeout_s)) + text


@pytest.mark.parametrize(
    "wait",
    [
        "reduce().get_future().then(lambda own: own.wait()).then(lambda own: own.wait()).wait()",
        "(work := reduce()).get_future_result().wait(); work.wait()",
        "[reduce().get_future() for _ in range(500)][-1].wait()",
        "torch.futures.collect_all([reduce().get_future() for _ in range(500)]).wait()",
        "torch.futures.wait_all([work.get_future() for work in recvs(500)])",
        "recvs(500)[-1].wait()",
        "pool = ThreadPoolExecutor(2); pool.submit(int).result(); reduce().wait()",
    ],
)
def test_a_deadlock_through_it_is_proven(run, wait):
    text = f"""
    if rank == 0:
        {wait}
    else:
        recvs(500)[-1].wait()
    wrong_result_used()
    """
    job = run(program(text), CHECKED_NCCL_STALL_S="600")
    job.report("deadlock", [], ["waits for rank 0", "waits for rank 1"], told=[0, 1])


@pytest.mark.parametrize("work", ["reduce()", "recvs(1)[0]"])
def test_a_deadlock_through_polling_is_a_notice_and_then_an_error(run, work):
    text = f"""
    poll({work}) if rank == 0 else dist.recv(torch.ones(1), 0)
    """
    job = run(program(text, 3), CHECKED_NCCL_STALL_S="1")
    job.report("deadlock", [], ["polls for rank 1"], told=[0, 1])
    assert "notice: possible deadlock" in "".join(job.outputs), str(job)


def test_polling_for_a_message_from_a_rank_that_has_left(run):
    job = run(
        program("    poll(recvs(1)[0]) if rank == 0 else finish()", 3), CHECKED_NCCL_STALL_S="1"
    )
    job.report("skipped", told=[0])
    assert "may not need the message" in job.output(0), str(job)


def test_polling_for_a_late_message_is_a_notice(launch):
    job = launch(
        program("    poll(recvs(1)[0]) if rank == 0 else time.sleep(3600)"),
        CHECKED_NCCL_STALL_S="1",
    )
    assert "rank 1" in job.until_printed("notice: stall").output(0)


def test_a_program_may_poll_for_a_message_that_never_comes(on_both):
    text = """
    stop = recvs(1)[0] if rank == 0 else None
    for turn in range(2):
        for _ in range(70 * (rank == 0)):
            assert not stop.is_completed()
            time.sleep(0.01)
        if turn == 0:
            dist.barrier()
    """
    assert "notice" not in on_both(program(text)).output(0)


def test_a_wait_on_a_future_of_the_programs_own_is_no_deadlock(on_both):
    text = """
    if rank == 0:
        future, ready = reduce().get_future(), torch.futures.Future()
        threading.Timer(1.5, ready.set_result, [1]).start()
        ready.wait()
        dist.send(torch.ones(1), 1)
        future.wait()
    else:
        dist.recv(torch.ones(1), 0)
        reduce().wait()
    finish()
    """
    on_both(program(text))


def test_a_pool_that_is_at_work_may_break_a_cycle(on_both):
    text = """
    ThreadPoolExecutor(1).submit(lambda: (time.sleep(1.5), dist.send(torch.ones(1), 1 - rank)))
    dist.recv(torch.ones(1), 1 - rank)
    dist.barrier()
    """
    on_both(program(text))


@pytest.mark.parametrize("policy", ["defer", "watch"])
def test_the_callback_of_a_call_that_can_still_end_may_break_a_cycle(on_both, policy):
    text = """
    time.sleep(2 * (rank == 2))
    future = reduce().get_future()
    if rank < 2:
        future = future.then(lambda _: dist.send(torch.ones(1), 1 - rank))
        dist.recv(torch.ones(1), 1 - rank)
    future.wait()
    finish()
    """
    on_both(program(text), 3, CHECKED_NCCL_LAUNCH=policy)


@pytest.mark.parametrize("policy", ["defer", "watch"])
def test_a_cycle_is_proven_beside_calls_that_it_holds_up(run, policy):
    text = """
    for group in [None, dist.new_group()] * 3 * (rank == 0):
        dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
    dist.recv(torch.ones(1), 1 - rank)  # blame
    """
    run(program(text), CHECKED_NCCL_LAUNCH=policy).report("deadlock", told=[0, 1])


def test_ctrl_c_interrupts_a_wait_on_a_derived_future(launch):
    text = """
    time.sleep(3600 * rank)
    torch.futures.wait_all([reduce().get_future().then(lambda done: done.wait()) for _ in range(2)])
    """
    job = launch(program(text), CHECKED_NCCL_STALL_S="1").until_printed("notice: stall")
    os.kill(job.pids[0], signal.SIGINT)
    assert "KeyboardInterrupt" in job.wait(stuck=[1]).output(0)
    assert job.reports == []


def test_ctrl_c_is_not_lost_while_a_signal_has_the_sleeper_awake(launch):
    text = """
    import ctypes
    time.sleep(3600 * rank)
    libc, main = ctypes.CDLL(None), threading.get_ident()
    libc.signal(signal.SIGHUP, libc.sleep)  # Its number is 1, so this handler takes a second.

    def send_signals():
        for pause, number in [(1, signal.SIGHUP), (0.3, signal.SIGINT)]:
            time.sleep(pause)
            signal.pthread_kill(main, number)

    future = reduce().get_future()
    threading.Thread(target=send_signals).start()
    future.wait()
    """
    assert "KeyboardInterrupt" in launch(program(text)).wait(stuck=[1], limit_s=30).output(0)


def test_a_ctrl_c_that_the_program_has_caught_ends_no_later_wait(on_both):
    text = """
    futures = []
    for _ in range(2):
        time.sleep(1.0 * rank)
        futures.append(reduce().get_future())
    futures[0].wait()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    futures[1].wait()
    finish()
    """
    on_both(program(text))


@pytest.mark.parametrize("source", ["1", "None"])
@pytest.mark.parametrize("end", ["finish()", "pass"])
def test_a_daemons_last_recv_is_no_fault(run, source, end):
    text = f"""
    if rank == 0:
        threading.Thread(target=dist.recv, args=(torch.ones(1), {source}), daemon=True).start()
    dist.barrier()
    time.sleep(1.5 * (rank == 0))
    {end}
    """
    run(program(text)).assert_clean()


def test_a_daemons_recv_counts_if_the_program_waits_for_that_thread(run):
    text = """
    if rank == 0:
        receive = lambda: dist.recv(torch.ones(1), 1)  # blame
        thread = threading.Thread(target=receive, daemon=True)
        thread.start()
        thread.join()
    """
    run(program(text)).report("skipped", told=[0])
