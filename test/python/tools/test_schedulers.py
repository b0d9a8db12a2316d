"""What a launcher or a batch script can read of a report."""

import json
import subprocess
import sys

import pytest
from jobs import LIMIT_S, PRELUDE, python

pytestmark = pytest.mark.full_only


def test_torchrun_shows_the_report_as_the_root_cause(tmp_path):
    (tmp_path / "train.py").write_text(
        PRELUDE + "rank, _ = start()\ndist.all_reduce(torch.ones(1 + rank))\n"
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = python(*launcher, "--nproc-per-node=2", "train.py", cwd=tmp_path, BACKEND="checked_nccl")
    assert done.returncode == 1, done.stdout
    assert "checked_nccl: mismatch at call 1" in done.stdout.partition("Root Cause")[2], done.stdout


def test_a_program_that_goes_on_leaves_no_root_cause(launch):
    source = """
        path = os.environ["TORCHELASTIC_ERROR_FILE"] = f"error{os.environ['RANK']}.json"
        rank, _ = start()
        with pytest.raises(checked_nccl.CollectiveError):
            dist.all_reduce(torch.ones(1 + rank), group=dist.new_group())
        assert "mismatch" in open(path).read()
        dist.barrier()
        limit = time.monotonic() + 30
        while os.path.exists(path):
            assert time.monotonic() < limit
            time.sleep(0.02)
        finish()
    """
    job = launch(source).wait()
    assert job.codes == [0, 0], str(job)
    assert not list(job.folder.glob("error*.json"))


def test_explain_prints_the_suspect_hosts_and_nothing_else(tmp_path):
    def hosts(folder=tmp_path):
        command = [sys.executable, "-m", "checked_nccl", "explain", "--suspect-hosts", folder]
        done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_S)
        (tmp_path / "errors").write_text(done.stderr)
        return done.returncode, done.stdout

    assert hosts() == (0, "")
    for number, (severity, names) in enumerate(
        [("error", ["n2", "$(reboot)"]), ("error", ["n1", "n2", "-x"]), ("notice", ["n3"])]
    ):
        report = {"format": 1, "kind": "stall", "severity": severity, "group": "", "text": ""}
        text = json.dumps(report | {"suspect_hosts": names})
        (tmp_path / f"report-{number}.json").write_text(text)
    assert hosts() == (0, "n1,n2\n")
    assert "'$(reboot)' is left out" in (tmp_path / "errors").read_text()
    assert hosts(tmp_path / "absent") == (2, "")
