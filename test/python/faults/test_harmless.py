"""The checker's own connections, threads and signals do a correct job no harm."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch
from jobs import PRELUDE, clean_environment, reports_in

pytestmark = pytest.mark.full_only

QUICK_EXIT = True


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["1", "observe"])
def test_connections_that_are_reset_every_second(launch, mode):
    """RESET_CALLS=1000000 makes it a soak test."""
    calls = int(os.getenv("RESET_CALLS", "20000"))
    job = launch(
        f"""
        from contextlib import suppress
        from job import reset, tcp_connections

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        def keep_resetting():  # Gloo is on 127.0.0.2, and the store is a file.
            while True:
                time.sleep(1)
                for end in tcp_connections():
                    with suppress(OSError):  # The other rank may have just reset it.
                        if "127.0.0.2" not in (end.getsockname()[0], end.getpeername()[0]):
                            reset(end)
                            os.write(1, b"RESET\\n")

        def make_gloo(store, rank, size, timeout):
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.2")]
            return dist.ProcessGroupGloo(store, rank, size, options)

        dist.Backend.register_backend("gloo_aside", make_gloo, devices=["cpu"])
        checked_nccl.register("checked_aside", cpu="gloo_aside")
        rank = int(os.environ["RANK"])
        dist.init_process_group("checked_aside", "file://" + os.path.abspath("store"), rank=rank,
                                world_size=2)
        resetter = threading.Thread(target=keep_resetting, daemon=True)
        resetter.start()
        for step in range({calls}):
            if step == {calls // 5}:
                warm = resident()
            total = torch.tensor([float(step + rank)])
            dist.all_reduce(total)
            assert total.item() == 2 * step + 1
        dist.barrier()
        assert resetter.is_alive()
        print("GROWTH", resident() - warm, "CALLS", checked_nccl.stats()["calls"])
        finish()
        """,
        hosts=2,
        CHECKED_NCCL=mode,
    )
    job.wait(limit_s=90 + calls / 200).assert_clean()
    print(job)
    for output in job.outputs:
        growth, made = map(int, re.search(r"GROWTH (-?\d+) CALLS (\d+)", output).groups())
        assert (growth < 4 << 20, made, "RESET" in output) == (True, calls + 1, True), str(job)


def test_a_child_of_a_callback_gets_its_signals(run):
    job = run("""
        import subprocess

        def show_mask(*_):
            status = subprocess.run(["grep", "SigBlk", "/proc/self/status"], capture_output=True)
            print(status.stdout.decode())

        checked_nccl.on_finding(show_mask)
        rank, world = start()
        time.sleep(0.3 * rank)
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(show_mask).wait()
        dist.all_reduce(torch.ones(1 + rank))
    """)
    for output in job.outputs:
        assert [int(mask, 16) for mask in re.findall(r"SigBlk:\s(\w+)", output)] == [0, 0], str(job)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="Gloo's threads have no name")
def test_python_outlasts_what_gloos_thread_is_freeing(run):
    """A thread that takes the GIL while Python shuts down aborts the process."""
    program = """
        freeing = threading.Event()

        class Slow:
            def __del__(self):
                freeing.set()
                time.sleep(0.1)
                print("FREED")

        rank, world = start()
        kept = dist.group.WORLD  # As DDP does, so that its threads are not joined.
        time.sleep(0.5 * rank)
        tensor = torch.ones(1)
        if rank == 0:
            tensor.slow = Slow()
        dist.all_reduce(tensor, async_op=True)
        del tensor
        assert rank == 1 or freeing.wait(10)
        finish()
    """
    job = run(program, QUICK_EXIT="")
    job.assert_clean()
    assert "FREED" in job.outputs[0], str(job)


def test_an_observed_rank_does_not_hold_sigterm_back_after_a_peers_end(launch):
    job = launch(
        """
        rank, world = start()
        dist.barrier()
        if rank == 0:
            time.sleep(0.5)
            own = int(open("/proc/self/status").read().split("SigCgt:")[1].split()[0], 16)
            print("CAUGHT", own >> (signal.SIGTERM - 1) & 1)
        os._exit(0)
        """,
        CHECKED_NCCL="observe",
        CHECKED_NCCL_REPORT_DIR="",
    )
    assert "CAUGHT 0" in job.wait().output(0)


def test_many_open_messages_need_no_more_threads_than_a_job_has(run):
    if os.getuid() != 0:
        pytest.skip("only root can become a user whose threads are all its own")
    job = run(
        """
        import resource
        rank, world = start()
        dist.barrier()
        os.chmod(".", 0o777)
        os.setuid(54400 + rank)
        resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
        others = [peer for peer in range(world) if peer != rank]
        got = {(peer, tag): torch.zeros(1 << 19) for peer in others for tag in range(3)}
        works = [dist.irecv(room, peer, tag=tag) for (peer, tag), room in got.items()]
        sent = torch.full((1 << 19,), float(rank))
        works += [dist.isend(sent, peer, tag=tag) for peer, tag in reversed(got)]
        for work in works:
            work.wait()
        assert all(room.eq(peer).all() for (peer, _), room in got.items())
        finish()
        """,
        4,
        CHECKED_NCCL_REPORT_DIR="",
    )
    assert job.codes == [0] * 4, str(job)
    assert "warning" not in str(job)


@pytest.mark.extended
def test_a_host_that_vanishes_is_found_and_a_stopped_process_is_not(two_hosts, tmp_path):
    """Two jobs span the same two hosts, and only one of them has its link cut."""
    source = """
        rank, world = start()
        dist.barrier()
        open(f"{os.environ['CHECKED_NCCL_REPORT_DIR']}{rank}", "w").close()
        while rank == 1 and not os.path.exists("go"):
            time.sleep(0.05)
        dist.barrier()
        finish()
    """
    (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(source))

    def ip(host, command):
        subprocess.run(["ip", "-n", two_hosts[host], *command.split()], check=True, timeout=30)

    ip(0, f"link add other type veth peer name other netns {two_hosts[1]}")
    for host in range(2):
        ip(host, f"address add 198.51.100.{host + 1}/24 dev other")
        ip(host, "link set other up")
    ranks = {}
    try:
        for name, link, first in [("cut", "wire", "192.0.2.1"), ("idle", "other", "198.51.100.1")]:
            for rank in range(2):
                env = clean_environment(
                    BACKEND="checked_nccl",
                    GLOO_SOCKET_IFNAME=link,
                    MASTER_ADDR=first,
                    MASTER_PORT=str(29500 + len(name)),
                    RANK=str(rank),
                    WORLD_SIZE="2",
                    CHECKED_NCCL_REPORT_DIR=name,
                )
                command = ["ip", "netns", "exec", two_hosts[rank], sys.executable, "train.py"]
                ranks[name, rank] = subprocess.Popen(command, cwd=tmp_path, env=env)
        deadline = time.monotonic() + 120
        while not all((tmp_path / f"{name}{rank}").exists() for name, rank in ranks):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        ranks["idle", 1].send_signal(signal.SIGSTOP)
        time.sleep(2)
        ip(1, "address flush dev wire")  # Its packets now vanish, and rank 0's link stays up.
        assert ranks["cut", 0].wait(60) == 1
        (tmp_path / "go").touch()
        ranks["idle", 1].send_signal(signal.SIGCONT)
        assert [ranks["idle", rank].wait(60) for rank in range(2)] == [0, 0]
    finally:
        for process in ranks.values():
            process.kill()
            process.wait()
    assert ("rank_lost", [1]) in [(r["kind"], r["suspects"]) for r in reports_in(tmp_path / "cut")]
    assert reports_in(tmp_path / "idle") == []
