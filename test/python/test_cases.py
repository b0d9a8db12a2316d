"""The programs in test/cases, whose README describes a case."""

import ast

import pytest
import torch
from jobs import CASES

MODES = {
    "named": {},
    "two-hosts": {"hosts": 2},
    "builtin": {"builtin": True},
    "gate": {"CHECKED_NCCL_LAUNCH": "gate"},
}


def read_case(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "CASE":
            return ast.literal_eval(node.value)
    raise ValueError(f"{path} has no CASE")


def combinations():
    """The training cases are slow, and add nothing about transports or launch policies."""
    for path in sorted(CASES.glob("*/*.py")):
        for mode in ("named", "builtin") if read_case(path)["stage"] == "training" else MODES:
            yield pytest.param(path, mode, id=f"{path.stem}-{mode}")


@pytest.mark.parametrize(("path", "mode"), list(combinations()))
def test_case(launch, path, mode):
    case = read_case(path)
    if torch.__version__ < case.get("torch", "2.9"):
        pytest.skip(f"plain Gloo cannot run it before torch {case['torch']}")
    job = launch(path, case["ranks"], **MODES[mode], **case.get("env", {}))
    stuck = case.get("stuck", [])
    job.wait(stuck, limit_s=4 * case.get("limit_s", 15))
    if "kind" not in case:
        job.assert_clean()
        return
    job.report(case["kind"], case.get("suspects"), case.get("mentions", ()), case.get("told", ()))
    gone = [*stuck, *case.get("dies", [])]
    codes = {code for rank, code in enumerate(job.codes) if rank not in gone}
    assert codes == {0} if case.get("outcome") == "clean" else {1} <= codes <= {0, 1}, str(job)
