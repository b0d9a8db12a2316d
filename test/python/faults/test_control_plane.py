"""What a job exposes on a shared machine, and what it does when the network fails."""

import contextlib
import os
import random
import socket
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from jobs import PRELUDE, clean_environment, reports_in

pytestmark = pytest.mark.full_only

PAUSED = """
    rank, world = start()
    dist.barrier()
    print("paused")
    while not os.path.exists("go"):
        time.sleep(0.02)
    time.sleep(0.3 * rank)
    total = torch.full((1,), float(os.getenv("SHARE", 1)))
    dist.all_reduce(total)
    assert total.item() == world * float(os.getenv("SHARE", 1))
    finish()
"""


def paused(launch, **options):
    return launch(PAUSED, **options).until_printed("paused", 0).until_printed("paused", 1)


def resume(job):
    (job.folder / "go").touch()
    job.wait().assert_clean()


def socket_rows(pid, table, inode_column):
    links = set()
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(entry))
    rows = [line.split() for line in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]]
    return [row for row in rows if f"socket:[{row[inode_column]}]" in links]


def tcp_listeners(pid):
    rows = socket_rows(pid, "tcp", 9) + socket_rows(pid, "tcp6", 9)
    return [row[1].split(":") for row in rows if row[3] == "0A"]


def test_only_a_job_on_several_hosts_opens_a_port_and_only_on_gloos_interface(launch):
    plain, local, spread = (
        tcp_listeners(paused(launch, **options).pids[1])
        for options in ({"BACKEND": "gloo"}, {}, {"hosts": 2})
    )
    assert len(local) == len(plain)
    assert len(spread) == len(plain) + 1
    assert {address for address, _ in spread} == {"0100007F"}


def test_garbage_is_dropped_and_the_job_goes_on(launch):
    # Over the do-nothing backend, every listening socket of rank 1 is the checker's.
    job = launch(
        """
        checked_nccl.register("checked_fake", cpu="fake")
        os.environ["BACKEND"] = "checked_fake"
        rank, world = start()
        print("paused")
        while not os.path.exists("go"):
            time.sleep(0.02)
        time.sleep(0.5 * rank)
        dist.barrier()
        finish()
        """,
        hosts=2,
    ).until_printed("paused", 1)
    ((_, port),) = tcp_listeners(job.pids[1])
    (name,) = {row[7] for row in socket_rows(job.pids[1], "unix", 6) if "/messages" in row[-1]}
    forged_hello = struct.pack("<QQqQQ", 0, 0, 0, 0, 0)
    noise = random.Random(0)
    with contextlib.ExitStack() as held:
        for family, address in [
            (socket.AF_INET, ("127.0.0.1", int(port, 16))),
            (socket.AF_UNIX, "\0" + name[1:]),
        ]:
            for payload in [
                forged_hello,
                b"GET / HTTP/1.1\r\n" * 4,
                noise.randbytes(999),
                b"x",
            ] * 70:
                client = held.enter_context(socket.socket(family))
                client.connect(address)
                client.settimeout(30)
                client.sendall(payload)
                if len(payload) >= len(forged_hello):
                    with contextlib.suppress(ConnectionResetError):
                        assert client.makefile("rb").read() in (b"", b"\xff" * 8)  # A refusal.
        resume(job)


def test_shared_memory_is_nameless(launch):
    job = paused(launch)
    for pid in job.pids:
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        shared = {line.split(None, 5)[5] for line in lines if line.split()[1] == "rw-s"}
        assert "/memfd:checked_nccl (deleted)" in shared
        assert not any(name.startswith("/dev/shm") for name in shared)


def test_two_jobs_on_one_host_never_mix(launch):
    for job in [paused(launch, SHARE="1"), paused(launch, SHARE="10")]:
        resume(job)


def test_threads_and_descriptors_do_not_grow_with_groups(run):
    run("""
        checked_nccl.register("checked_fake", cpu="fake")
        os.environ["BACKEND"] = "checked_fake"
        rank, world = start()
        def count(folder):
            return len(os.listdir(f"/proc/self/{folder}"))
        dist.barrier()
        threads, descriptors = count("task"), count("fd")
        for group in [dist.new_group() for _ in range(200)]:
            dist.barrier(group)
        assert count("task") < threads + 10 and count("fd") < descriptors + 10
        finish()
    """).assert_clean()


@pytest.mark.extended
def test_a_partition_between_network_namespaces(two_hosts, tmp_path):
    source = """
        import subprocess
        rank, world = start()
        for step in range(20):
            total = torch.ones(1)
            dist.all_reduce(total)
            assert total.item() == world
        open(f"done{rank}", "w").close()
        while rank == 2 and not all(os.path.exists(f"done{r}") for r in range(world)):
            time.sleep(0.02)
        if rank == 2:
            subprocess.run(["ip", "link", "set", "wire", "down"], check=True)
            open("cut", "w").close()
        while not os.path.exists("cut"):
            time.sleep(0.02)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
        dist.all_reduce(total)
        wrong_result_used()
    """
    (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(source))
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, host in enumerate([0, 0, 1]):
            env = clean_environment(
                BACKEND="checked_nccl",
                GLOO_SOCKET_IFNAME="wire",
                MASTER_ADDR="192.0.2.1",
                MASTER_PORT="29500",
                RANK=str(rank),
                WORLD_SIZE="3",
                CHECKED_NCCL_REPORT_DIR=f"host{host}",
            )
            command = ["ip", "netns", "exec", two_hosts[host], sys.executable, "train.py"]
            ranks.append(stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=env)))
            stack.callback(ranks[-1].kill)
        assert [process.wait(120) for process in ranks] == [1, 1, 1]
    for host, suspects in enumerate([[2], [0, 1]]):
        (report,) = reports_in(tmp_path / f"host{host}")
        assert (report["kind"], report["seq"], report["suspects"]) == ("timeout", 21, suspects)
        assert "unreachable" in report["text"]
