"""The changes to torch: all apply here, and none that is missing goes unnoticed."""

import pytest
import torch
import torch.distributed as dist
from jobs import python

AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
ALONE = "dist.init_process_group({!r}, store=dist.HashStore(), rank=0, world_size=1)"


def on_other_torch(change, program, **env):
    """Run `program` on a torch that `change` has altered before the package gets to see it."""
    source = f"""
import inspect, torch, torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

def rewrite(function, old, new):
    exec(inspect.getsource(function).replace(old, new), vars(c10d))

{change}
from checked_nccl import _autoload
_autoload.on_import()
print("imported")
{program}
"""
    done = python("-c", source, **{AUTOLOAD: "0"}, **env)
    assert "imported\n" in done.stdout, done.stdout
    return done


def assert_refused(done, *mentions):
    assert done.returncode == 1, done.stdout
    assert "checking is on" not in done.stdout
    error = done.stdout.splitlines()[-1]
    assert all(word in error for word in ("RuntimeError: checked_nccl", *mentions)), done.stdout


RENAMED_HELPER = """
rewrite(c10d._new_process_group_helper, "def _new_process_group_helper", "def _make_group")
c10d.__dict__.pop("_new_process_group_helper")
init = inspect.unwrap(c10d.init_process_group)
names = [n.replace("_new_process_group_helper", "_make_group") for n in init.__code__.co_names]
init.__code__ = init.__code__.replace(co_names=tuple(names))
"""


@pytest.mark.parametrize("warnings", ["ignore", "error:checked_nccl"])
def test_a_job_does_not_start_unchecked_on_a_torch_that_lacks_a_required_part(warnings):
    env = {"CHECKED_NCCL": "1", "PYTHONWARNINGS": warnings}
    done = on_other_torch(RENAMED_HELPER, ALONE.format("gloo"), **env)
    assert_refused(done, "_new_process_group_helper", torch.__version__)


def test_that_torch_still_runs_a_job_that_asks_for_no_checking():
    done = on_other_torch(RENAMED_HELPER, ALONE.format("gloo"))
    assert done.returncode == 0, done.stdout
    assert "checked_nccl" not in done.stdout


def test_a_group_in_which_nothing_was_wrapped_is_an_error():
    change = """
dist.ProcessGroup._attach = vars(dist.ProcessGroup)["_register_backend"]
rewrite(c10d._new_process_group_helper, "._register_backend(", "._attach(")
"""
    done = on_other_torch(change, ALONE.format("gloo"), CHECKED_NCCL="1")
    assert_refused(done, "gloo", "would not be checked")


def test_a_renamed_local_of_torchs_frame_is_named():
    change = """
import re
source = inspect.getsource(c10d._new_process_group_helper)
exec(re.sub(r"\\bbackend_config\\b(?!=)", "layout", source), vars(c10d))
"""
    done = on_other_torch(change, ALONE.format("checked_nccl"))
    assert_refused(done, "backend_config", torch.__version__)


def test_a_job_is_checked_without_an_optional_part():
    change = "del torch.nn.parallel.DistributedDataParallel._pre_forward"
    done = on_other_torch(change, ALONE.format("checked_nccl"))
    assert done.returncode == 0, done.stdout
    assert "checking is on" in done.stdout


@pytest.mark.checked_ranks(1)
def test_a_scalers_subclass_keeps_its_class_keywords_and_its_other_bases():
    class Named:
        def __init_subclass__(cls, name="none", **keywords):
            super().__init_subclass__(**keywords)
            cls.name = name

    class Plain(torch.amp.GradScaler, Named):
        pass

    class Given(torch.amp.GradScaler, Named, name="given"):
        def scale(self, outputs):
            return outputs

    assert (Plain.name, Given.name) == ("none", "given")
    assert hasattr(Given.scale, "__wrapped__")


@pytest.mark.checked_ranks(1, backend=None)
def test_every_patch_that_this_torch_needs_applies():
    from checked_nccl._torch.base import patches

    rows = [patch for listed in patches.PATCHES.values() for patch in listed]
    assert [why for patch in rows if (why := patches.attempt(patch))] == []
    assert hasattr(dist.ProcessGroup._register_backend, "__wrapped__")


@pytest.mark.parametrize(
    ("part", "status", "said"),
    [
        ("torch.nn.parallel.DistributedDataParallel._pre_forward", 0, "do not name DDP's steps"),
        ("torch.distributed.distributed_c10d._get_split_source", 1, "jobs cannot be checked"),
    ],
)
@pytest.mark.extended
def test_the_doctor_says_what_is_lost_with_a_part_of_torch(part, status, said):
    program = "from checked_nccl.cli.main import main; raise SystemExit(main(['doctor']))"
    done = on_other_torch(f"del {part}", f"import os; del os.environ['{AUTOLOAD}']; {program}")
    assert done.returncode == status, done.stdout
    (row,) = [line for line in done.stdout.splitlines() if line.startswith("torch patches")]
    assert part.rpartition(".")[2] in row
    assert said in row
