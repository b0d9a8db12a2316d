import pytest
from jobs import ROOT, python

pytestmark = pytest.mark.full_only


@pytest.mark.extended
def test_a_sample_of_torchs_own_tests():
    done = python(ROOT / "scripts/torch_suite.py", "--every=8", limit_s=900)
    assert done.returncode == 0, done.stdout
