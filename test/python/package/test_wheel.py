"""The wheel of `scripts/wheel`, from which `scripts/test` has installed the package."""

import base64
import csv
import hashlib
import re
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
from jobs import ROOT, reports_in

TORCH = torch.__version__.partition("+")[0]

TRAIN = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
with open(f"maps{dist.get_rank()}", "w") as maps:
    maps.write(open("/proc/self/maps").read())
dist.all_reduce(torch.ones(2 + dist.get_rank()))
"""


@pytest.fixture
def wheel() -> Path:
    (found,) = Path(sys.prefix, "wheel").glob("*.whl")
    return found


def test_the_wheel_names_and_requires_its_torch(wheel: Path) -> None:
    version = metadata.version("checked_nccl")
    assert re.fullmatch(rf"[\d.]+\+torch{re.escape(TORCH)}", version)
    assert wheel.name.startswith(f"checked_nccl-{version}-cp3{sys.version_info.minor}-")
    assert metadata.requires("checked_nccl") == [f"torch=={TORCH}"]


def test_its_record_lists_every_file(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as files:
        (record,) = (name for name in files.namelist() if name.endswith("/RECORD"))
        rows = {name: rest for name, *rest in csv.reader(files.read(record).decode().splitlines())}
        assert rows.pop(record) == ["", ""]
        assert set(rows) == set(files.namelist()) - {record}
        for name, (digest, size) in rows.items():
            content = files.read(name)
            actual = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode()
            assert (f"{digest}=", int(size)) == (f"sha256={actual}", len(content))


def test_its_module_seeks_no_library_in_the_builds_folders(wheel: Path, tmp_path: Path) -> None:
    with zipfile.ZipFile(wheel) as files:
        (module,) = (files.extract(name, tmp_path) for name in files.namelist() if ".so" in name)
    dynamic = subprocess.check_output(["readelf", "--dynamic", module], text=True, timeout=60)
    assert "[libtorch_cpu.so]" in dynamic
    assert not re.search(r"RPATH|RUNPATH|\[.*/.*\]", dynamic), dynamic


@pytest.mark.full_only
@pytest.mark.extended
def test_it_installs_with_no_compiler_and_finds_a_fault_elsewhere(
    wheel: Path, tmp_path: Path
) -> None:
    """The new environment gets torch as the wheel's requirement, out of uv's cache."""
    fresh = tmp_path / "venv"
    uv = [sys.executable, "-m", "uv", "--offline"]
    cache = subprocess.check_output([*uv, "cache", "dir"], text=True, timeout=60).strip()
    env = {"PATH": str(fresh / "bin"), "UV_CACHE_DIR": cache, "GLOO_SOCKET_IFNAME": "lo"}

    def run(*command: object) -> subprocess.CompletedProcess[str]:
        words = list(map(str, command))
        return subprocess.run(
            words, cwd=tmp_path, env=env, text=True, capture_output=True, timeout=300
        )

    for command in (["venv", fresh], ["pip", "install", wheel]):
        python = fresh / "bin/python" if fresh.exists() else sys.executable
        done = run(*uv, *command, "--python", python)
        assert done.returncode == 0, done.stderr
    (tmp_path / "train.py").write_text(TRAIN)
    done = run("checked-nccl", "run", "-n", 2, "--timeout", 60, "--report-dir", "out", "train.py")
    assert done.returncode == 70, done.stderr
    (report,) = reports_in(tmp_path / "out")
    assert (report["kind"], "train.py:5" in report["text"]) == ("mismatch", True)
    maps = (tmp_path / "maps0").read_text()
    assert re.search(rf"{re.escape(str(fresh))}/.*/checked_nccl/_C\.", maps)
    assert not re.search(rf" ({re.escape(str(ROOT))}|{re.escape(sys.prefix)})/.*\.so", maps)
