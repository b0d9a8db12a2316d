"""The pytest plugin, as installed: one run of a user's suite, whose results are then looked at."""

import re
from xml.etree import ElementTree

import pytest
from jobs import python

from tools.command import has_ended, internal_error, until

pytestmark = pytest.mark.full_only

SUITE = """\
import dataclasses, os, signal, sys, threading, time, unittest
import pytest, torch, torch.distributed as dist
from checked_nccl.testing import expect_finding

ranks = pytest.mark.checked_ranks
IMPORTED_IN = os.getpid()

@dataclasses.dataclass
class Batch:
    size: int

@pytest.fixture
def batch(monkeypatch):
    monkeypatch.setenv("FROM_FIXTURE", "yes")
    return Batch(3)

@pytest.fixture
def lock():
    return threading.Lock()

def mismatch():
    dist.all_reduce(torch.ones(1 + (dist.get_rank() == 2)))

@ranks(1, 3)
@pytest.mark.parametrize("make", [torch.ones, lambda n: torch.full([n], 1)], ids=["a", "b"])
def test_passes(make, batch, tmp_path, monkeypatch, checked_ranks):
    value = make(batch.size)
    dist.all_reduce(value)
    assert value.tolist() == [checked_ranks] * 3
    assert isinstance(batch, Batch) and os.environ["FROM_FIXTURE"] == "yes"
    (tmp_path / os.environ["RANK"]).touch()
    dist.barrier()
    assert len(list(tmp_path.iterdir())) == checked_ranks

@ranks(2)
class TestMethods:
    def setup_method(self):
        self.ready = True

    def test_passes_in_a_class(self):
        assert self.ready and "FROM_FIXTURE" not in os.environ
        assert IMPORTED_IN == os.getppid()

@ranks(2, backend=None)
def test_passes_with_a_group_of_its_own():
    dist.init_process_group("gloo")
    with expect_finding("mismatch", match=r"float32\\[2\\]") as found:
        dist.all_reduce(torch.ones(1 + dist.get_rank()))
    assert found.report["seq"] == 1

@ranks(3)
@expect_finding("skipped", suspects=[1])
def test_passes_though_one_rank_gets_no_error():
    if dist.get_rank() != 1:
        dist.barrier()

@ranks(2)
def test_passes_with_a_rank_killed_on_purpose():
    with expect_finding("rank_lost", suspects=[1]):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

@ranks(2)
def test_passes_with_a_warning():
    def loss():
        dist.all_reduce(torch.ones(1))
    def accuracy():
        dist.all_reduce(torch.ones(1))
    for step in range(2):
        for log in (accuracy, loss) if dist.get_rank() and step else (loss, accuracy):
            log()

@ranks(2)
def test_skips():
    if dist.get_rank() == 1:
        pytest.skip("no data here")
    dist.barrier()

@ranks(3)
def test_assertion():
    print("said by", dist.get_rank())
    seen = [dist.get_rank()]
    assert seen != [1], "\\x1b[2J"
    dist.barrier()

@ranks(3)
def test_finding():
    mismatch()

@ranks(3)
def test_caught_finding():
    with pytest.raises(RuntimeError):
        mismatch()

@ranks(3)
def test_other_suspects():
    with expect_finding("mismatch", suspects=[0]):
        mismatch()

@ranks(3)
def test_finding_outside_the_block():
    with expect_finding("mismatch"):
        pass
    mismatch()

@ranks(2)
def test_no_finding():
    with expect_finding("deadlock"):
        dist.barrier()

@ranks(2, timeout=3)
def test_hang():
    time.sleep(3600 * dist.get_rank())
    dist.barrier()

@ranks(1, timeout=0.1, backend=None)
def test_hang_outside_a_call():
    time.sleep(3600)

@ranks(2)
def test_crash():
    if dist.get_rank() == 1:
        os._exit(0)

@ranks(2)
def test_unpicklable(lock): ...

@ranks("2")
def test_bad_count(): ...

@ranks(2, timeuot=3)
def test_bad_option(): ...

@ranks(2)
async def test_async(): ...

class Old(unittest.TestCase):
    @ranks(2)
    def test_unittest(self): ...

def test_no_marker():
    with expect_finding("mismatch"): ...
"""

FAILURES = {
    "test_assertion": [
        r"\Arank 1 failed: AssertionError: \\x1b\[2J",
        r"test_user.py:\d+: in test_assertion",
        r"E +assert \[1\] != \[1\]",
    ],
    "test_finding": [
        r"\Achecked_nccl: mismatch at call 1 .* rank 2",
        r"test_user.py:\d+ in mismatch",
    ],
    "test_caught_finding": [r"\Achecked_nccl: mismatch"],
    "test_other_suspects": [r"mismatch with suspects \[0\]; got mismatch with suspects \[2\]"],
    "test_finding_outside_the_block": [r"\Aranks 0-2 failed: .*CollectiveError"],
    "test_no_finding": [r"\Aexpected a finding: deadlock; got none"],
    "test_hang": [r"\Achecked_nccl: timeout at call 1 .*rank 1", r"test_user.py:\d+ in test_hang"],
    "test_hang_outside_a_call": [
        r"\Arank 0 did not finish in 10.2 s",
        r"line \d+ in test_hang_out",
    ],
    "test_crash": [r"\Arank 1 exited with status 0 before the test's end"],
    "test_unpicklable": ["cannot send 'lock' to the ranks"],
    "test_bad_count": ["needs a number of ranks"],
    "test_bad_option": ["not timeuot"],
    "test_async": ["cannot run an async function"],
    "test_unittest": ["cannot run a method of a unittest.TestCase"],
    "test_no_marker": ["expect_finding needs a test with @pytest.mark.checked_ranks"],
}


def run_pytest(folder, *options):
    quiet = {"PYTHONPATH": "", "PYTEST_ADDOPTS": "", "TMPDIR": str(folder)}
    done = python("-m", "pytest", "--strict-markers", *options, cwd=folder, limit_s=240, **quiet)
    assert not list(folder.glob("checked-nccl-*"))
    return done


def test_a_users_suite(tmp_path):
    (tmp_path / "test_user.py").write_text(SUITE)
    done = run_pytest(tmp_path, "--junit-xml=results.xml")
    cases = {c.get("name"): c for c in ElementTree.parse(tmp_path / "results.xml").iter("testcase")}

    passed = {name for name, case in cases.items() if len(case) == 0}
    assert passed == {name for name in cases if name.startswith("test_passes")}, done.stdout
    assert {"test_passes[1ranks-a]", "test_passes[3ranks-b]"} <= passed, passed
    assert len(passed) == 9
    assert cases["test_skips"].find("skipped").get("message") == "no data here"
    for name, patterns in FAILURES.items():
        for pattern in patterns:
            assert re.search(pattern, cases[name][0].text), (name, cases[name][0].text)
    assert "rank_lost" not in cases["test_assertion"][0].text
    assert cases["test_finding"][0].text.count("checked_nccl: mismatch") == 1
    assert "[rank 2] said by 2" in done.stdout
    assert "UserWarning: checked_nccl: callsite warning" in done.stdout


def test_an_internal_error_fails_a_test_unless_it_is_expected(tmp_path):
    (tmp_path / "test_user.py").write_text(f"""
import json, os, pathlib, pytest
from checked_nccl.testing import expect_finding

@pytest.mark.checked_ranks(1, backend=None)
def test_unexpected():
    folder = pathlib.Path(os.environ["CHECKED_NCCL_REPORT_DIR"])
    folder.mkdir(exist_ok=True)
    (folder / "new").write_text(json.dumps({internal_error()!r}))
    (folder / "new").rename(folder / "report-1.json")  # Whole at once, as the checker's files are.

@pytest.mark.checked_ranks(1, backend=None)
def test_expected():
    with expect_finding("internal_error", suspects=[]):
        test_unexpected()
""")
    done = run_pytest(tmp_path)
    assert "1 failed, 1 passed" in done.stdout, done.stdout
    assert "test_unexpected - Failed: checked_nccl: the headline" in done.stdout


@pytest.mark.extended
@pytest.mark.parametrize(
    "option", ["--checked-nccl-fail-on=Warning", "--override-ini=checked_nccl_fail_on=warning"]
)
def test_a_warning_fails_a_test_where_that_is_asked_for(tmp_path, option):
    (tmp_path / "test_user.py").write_text("""
import pytest, torch, torch.distributed as dist
from checked_nccl.testing import expect_finding

@pytest.mark.checked_ranks(2)
def test_warns():
    dist.all_gather([torch.empty(1)] * 2, torch.ones(1))

@pytest.mark.checked_ranks(2)
def test_expected():
    with expect_finding("misuse"):
        test_warns()

@pytest.mark.checked_ranks(2, fail_on="error")
def test_lenient():
    test_warns()

@pytest.mark.checked_ranks(2, fail_on="notice")
def test_misspelt():
    pass
""")
    done = run_pytest(tmp_path, option)
    assert "2 failed, 2 passed" in done.stdout, done.stdout
    assert "test_warns - Failed: checked_nccl: misuse warning" in done.stdout
    assert "fail_on is error or warning, not 'notice'" in done.stdout


def test_a_finding_that_cannot_be_written_fails_its_test(tmp_path):
    (tmp_path / "test_user.py").write_text("""
import pytest, resource, signal, torch, torch.distributed as dist

@pytest.mark.checked_ranks(2)
def test_no_room():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1 + dist.get_rank()))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
""")
    done = run_pytest(tmp_path)
    assert "1 failed" in done.stdout, done.stdout
    assert "had a finding, but could not write it" in done.stdout


@pytest.mark.extended
def test_under_xdist_and_from_a_package(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/__init__.py").touch()
    (tmp_path / "tests/test_user.py").write_text(SUITE)
    done = run_pytest(tmp_path, "-n2", "--import-mode=importlib", "-k", "passes or test_caught")
    assert "1 failed, 9 passed" in done.stdout, done.stdout
    assert "rank 2 differs in shape" in done.stdout


def test_a_suite_with_no_marker_is_left_alone(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import os, sys\n"
        "def test_it():\n"
        "    assert 'checked_nccl.testing.plugin' in sys.modules\n"
        "    assert not {'torch', 'checked_nccl.testing.job'} & set(sys.modules)\n"
        "    assert not [name for name in os.environ if name.startswith('CHECKED_NCCL')]\n"
    )
    done = run_pytest(tmp_path)
    assert done.returncode == 0, done.stdout


def test_killing_pytest_leaves_no_rank_behind(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import os, time, pytest\n"
        "@pytest.mark.checked_ranks(1, backend=None)\n"
        "@pytest.mark.parametrize('pid', [os.getpid()])\n"
        "def test_it(pid):\n"
        "    open(f'{os.getpid()}.pid', 'w').close()\n"
        "    os.kill(pid, 9)\n"
        "    time.sleep(600)\n"
    )
    assert python("-m", "pytest", cwd=tmp_path, TMPDIR=str(tmp_path)).returncode == -9
    (rank,) = tmp_path.glob("*.pid")
    until(lambda: has_ended(rank.stem))
