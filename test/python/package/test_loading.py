"""Installing the package changes nothing for a program that does not ask for it."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from jobs import ROOT, python

import checked_nccl

PACKAGE = Path(checked_nccl.__file__).parent
ALONE = "dist.init_process_group({!r}, store=dist.HashStore(), rank=0, world_size=1)"


def test_a_program_that_does_not_ask_is_left_alone():
    source = f"""
import sys, threading, torch, torch.distributed as dist
{ALONE.format("cpu:gloo")}
group = dist.group.WORLD
print(group.name(), type(group._get_backend(torch.device("cpu"))), threading.active_count())
print(group._get_sequence_number_for_group(), dist.Backend.default_device_backend_map)
print(dist.distributed_c10d._new_process_group_helper.__code__.co_filename)
print("checked_nccl._C" in sys.modules)
dist.destroy_process_group()
"""
    installed = python("-c", source)
    assert installed.returncode == 0, installed.stdout
    assert installed.stdout == python("-c", source, TORCH_DEVICE_BACKEND_AUTOLOAD="0").stdout


@pytest.mark.parametrize(
    "first",
    [
        "import checked_nccl, sys; assert 'torch' not in sys.modules",
        "from checked_nccl import CollectiveError",
        "import checked_nccl; checked_nccl.register('mine', cpu='gloo')",
    ],
)
def test_it_can_be_imported_before_torch(first):
    done = python(
        "-c", f"{first}\nimport torch.distributed as dist\n{ALONE.format('checked_nccl')}"
    )
    assert done.returncode == 0, done.stdout
    own = [line for line in done.stdout.splitlines() if not line.startswith("[Gloo]")]
    assert own[0] == "checked_nccl: checking is on: cpu over gloo"


@pytest.mark.parametrize(
    ("damage", "text", "message"),
    [
        ("built_for.txt", "2.1.0", "was built for torch 2.1.0, but torch"),
        ("built_for.txt", f"{torch.__version__}\nabc", "at commit abc, but the installed one"),
        ("_C.*.so", "2.1.0", "cannot be loaded"),
        ("_torch/groups/registry.py", "2.1.0", "Error"),
    ],
)
def test_a_broken_installation_never_breaks_import_torch(tmp_path, damage, text, message):
    shutil.copytree(PACKAGE, tmp_path / "checked_nccl")
    next((tmp_path / "checked_nccl").glob(damage)).write_text(text)
    source = f"import torch.distributed as dist\nprint('imported')\n{ALONE.format('checked_nccl')}"
    done = python("-c", source, cwd=tmp_path)
    assert done.stdout.startswith("imported\n")
    assert message in done.stdout.splitlines()[-1]
    assert damage.endswith(".py") or "pip install --force-reinstall" in done.stdout


@pytest.mark.parametrize(
    ("stand_in", "message"),
    [("raise ImportError", "pip install torch"), ("__version__ = '2.8.0'", "needs torch 2.9")],
)
def test_the_build_explains_a_missing_or_old_torch(tmp_path, stand_in, message):
    (tmp_path / "torch.py").write_text(stand_in)
    done = python(ROOT / "third_party/find_torch.py", PYTHONPATH=str(tmp_path))
    assert done.returncode != 0
    assert message in done.stdout


def test_every_method_of_this_torchs_backend_is_forwarded_or_declined():
    def without_comments(text):
        return re.sub(r"//.*", "", text)

    folder = "include/torch/csrc/distributed/c10d/Backend.hpp"
    roots = [Path(torch.__file__).parent, *Path(torch.__file__).parents]
    header = next(root / folder for root in roots if (root / folder).exists())
    methods = set(re.findall(r"virtual [^(;]*?(\w+)\(", without_comments(header.read_text())))
    methods.discard("clone")  # Of Backend::Options.
    assert {"allreduce", "barrier", "shutdown"} <= methods

    forwarding = (ROOT / "src/c10d/backend/forwarding_backend.hpp").read_text()
    ours = "".join(path.read_text() for path in (ROOT / "src/c10d/backend").glob("*.hpp"))
    overridden = re.findall(r"(\w+)\([^;{}]*?\)\s*(?:const\s*)?override", without_comments(ours))
    listed = re.search(r"Declined on purpose:(.*?)\nclass ", forwarding, re.DOTALL)[1]
    assert methods - set(overridden) - set(re.findall(r"`(\w+)`", listed)) == set()
