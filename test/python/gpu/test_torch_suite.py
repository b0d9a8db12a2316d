import pytest
from jobs import ROOT, python


def test_a_sample_of_torchs_own_tests_on_nccl(gpus):
    if gpus.count < 2:
        pytest.skip("it needs 2 GPUs")
    suite = ROOT / "scripts/torch_suite.py"
    done = python(suite, "--backend=nccl", "--every=8", limit_s=900, **gpus.environment)
    assert done.returncode == 0, done.stdout
