"""The recipes of docs/cluster.md, as that page has them, each in namespaces of its own."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from gpu.conftest import SOFTGPU
from jobs import LIMIT_S, ROOT, clean_environment, reports_in

pytestmark = [
    pytest.mark.full_only,
    pytest.mark.extended,
    pytest.mark.skipif(os.geteuid() != 0, reason="needs the right to make namespaces"),
]

TRAIN = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
value = torch.ones(1, dtype=torch.int32 if dist.get_rank() else torch.float32)
dist.all_reduce(value)
open(f"went-on-{dist.get_rank()}", "w").close()
dist.destroy_process_group()
"""

ON_A_BAD_HOST = """\
import os, socket, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
if socket.gethostname() == "b":
    os.environ["SOFTGPU_FAULT"] = f"ecc {rank} 1"
os.environ["LOCAL_RANK"] = str(rank)  # The hosts share one machine's GPUs.
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
for _ in range(3):
    dist.all_reduce(value := torch.ones(1, device="cuda"))
    value.item()
dist.destroy_process_group()
open(f"went-on-{socket.gethostname()}", "w").close()
"""

HOST = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # SLURM resolves no name on a host that has only 127.0.0.1.
hostname localhost
mount --bind hosts /etc/hosts
"""

SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=a NodeHostname=localhost Port=7001
NodeName=b NodeHostname=localhost Port=7002
NodeName=c NodeHostname=localhost Port=7003
PartitionName=all Nodes=a,b,c Default=YES
"""


def recipe(language: str) -> str:
    page = (ROOT / "docs/cluster.md").read_text()
    (found,) = re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    return found


def isolated(folder: Path, script: str, train: str = TRAIN, **env: str) -> str:
    """Run it on a host that has only loopback. Whatever it starts ends with it."""
    (folder / "train.py").write_text(train)
    (folder / "hosts").write_text("127.0.0.1 localhost train-0.train a b c\n")
    spaces = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["unshare", *spaces, "timeout", str(2 * LIMIT_S), "bash", "-ec", HOST + script],
        cwd=folder,
        env=clean_environment(PATH=path, **env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=3 * LIMIT_S,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def assert_found(reports: Path, output: str) -> None:
    found = [(report["kind"], "train.py:4" in report["text"]) for report in reports_in(reports)]
    assert found == [("mismatch", True)], output


def on_slurm(folder: Path, script: str, train: str = TRAIN) -> str:
    if not shutil.which("slurmd"):
        pytest.skip("needs SLURM")
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    (folder / "train.sbatch").write_text(recipe("bash"))
    daemons = """
        slurmctld -D &
        for node in a b c; do unshare --uts sh -c "hostname $node; exec slurmd -D -N $node" & done
        until [[ $(sinfo --noheader --format '%D %t') == '3 idle' ]]; do sleep 0.2; done
    """
    return isolated(folder, daemons + script, train, SLURM_CONF=str(folder / "slurm.conf"))


def test_a_slurm_job_on_two_nodes_is_stopped_and_explained(tmp_path: Path) -> None:
    script = """
        CHECKED_NCCL=1 sbatch --wait --nodes 2 train.sbatch || echo 'the job failed'
        cat slurm-1.out
        checked-nccl explain reports/1 >explained
    """
    output = on_slurm(tmp_path, script)
    assert_found(tmp_path / "reports/1", output)
    assert "the job failed" in output
    assert "Submitted batch job 2" not in output
    assert not list(tmp_path.glob("went-on-*"))
    assert "the calls differ" in (tmp_path / "explained").read_text()


@pytest.mark.skipif(not SOFTGPU.exists(), reason="needs the software GPU")
def test_a_slurm_job_is_submitted_again_without_the_host_of_a_failed_gpu(tmp_path: Path) -> None:
    script = f"""
        env $(cat {SOFTGPU}) CHECKED_NCCL=1 sbatch --wait --nodes 2 train.sbatch || true
        while [[ $(squeue --noheader) ]]; do sleep 0.2; done
        cat slurm-*.out
    """
    output = on_slurm(tmp_path, script, ON_A_BAD_HOST)
    assert [each["suspect_hosts"] for each in reports_in(tmp_path / "reports/1")] == [["b"]], output
    assert sorted(path.name for path in tmp_path.glob("went-on-*")) == ["went-on-a", "went-on-c"]


def test_the_pods_of_the_kubernetes_job_observe_a_fault_and_go_on(tmp_path: Path) -> None:
    """There is no Kubernetes here: each pod is its command and variables, with one rank."""
    import yaml

    service, job = yaml.safe_load_all(recipe("yaml"))
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert pod["subdomain"] == service["metadata"]["name"]
    assert f"--master-addr={job['metadata']['name']}-0.{pod['subdomain']}" in container["command"]
    script = ""
    for index in range(job["spec"]["completions"]):
        env = [f"{item['name']}={item.get('value', index)}" for item in container["env"]]
        line = shlex.join(["env", *env, f"CHECKED_NCCL_HOST_ID={index}", *container["command"]])
        line = line.replace("$(NODE)", str(index)).replace("=/reports", "=reports")
        script += f"{line.replace('--nproc-per-node=8', '--nproc-per-node=1')} & pods+=($!)\n"
    output = isolated(tmp_path, script + 'for pod in "${pods[@]}"; do wait "$pod"; done')
    assert_found(tmp_path / "reports/train", output)
    assert len(list(tmp_path.glob("went-on-*"))) == 2
