"""For tests that run on several ranks under `@pytest.mark.checked_ranks`."""

# Every pytest run imports this package, so nothing in it may import torch at the top.

from checked_nccl.testing.expectation import expect_finding

__all__ = ["expect_finding"]

MARKER = "checked_ranks"
FAIL_ON = "checked_nccl_fail_on"
