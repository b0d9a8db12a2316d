import contextlib
import subprocess
import sys
import textwrap

from jobs import PRELUDE, clean_environment


def test_a_cluster_that_is_set_up_for_nccl_alone(gpus, two_hosts, tmp_path):
    """Left to itself, Gloo would listen on loopback here, and NCCL's defaults would take `ib0`."""
    source = """
        dist.init_process_group("checked_nccl", timeout=timedelta(seconds=60))
        for group in (None, dist.new_group()):
            dist.all_reduce(total := torch.ones(1), group=group)
            assert total.item() == 2
        finish()
    """
    (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(source))
    (tmp_path / ".nccl.conf").write_bytes(b"# Ours\r\n\r\nNCCL_SOCKET_IFNAME=,wire:1\r\n")
    env = clean_environment(**gpus.environment, HOME=str(tmp_path), WORLD_SIZE="2")
    env |= {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500"}
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_CONF_FILE"):
        env.pop(name, None)
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(two_hosts):
            for step in (
                "link add ib0 up type veth peer name dead_end",
                "link set dead_end up",
                f"address add 198.51.100.{rank + 1}/32 dev ib0",
            ):
                subprocess.run(["ip", "-n", host, *step.split()], check=True, timeout=30)
            command = ["ip", "netns", "exec", host, sys.executable, "train.py"]
            process = subprocess.Popen(command, cwd=tmp_path, env=env | {"RANK": str(rank)})
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.wait(120) for process in ranks] == [0, 0]
