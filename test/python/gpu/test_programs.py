"""The programs in programs/, by name and with CHECKED_NCCL=1, beside plain NCCL as the control."""

import inspect
import socket
import time
from pathlib import Path

import pytest
from jobs import turn_of

from gpu.programs import blocked, corners, devices, faulty, graphs, healthy, named, recovery
from gpu.programs.common import CLEAN, RAISED, TOLD

pytestmark = pytest.mark.hardware

PROGRAMS = [
    pytest.param(function, id=f"{module.__name__.rpartition('.')[2]}.{name}")
    for module in (healthy, corners, named, graphs, faulty, blocked, recovery, devices)
    for name, function in vars(module).items()
    if hasattr(function, "expected")
]
HANG_S = 2
"""How long the control gets beyond the end of the checked jobs, which were started after it."""


def assert_ends(job, expected):
    ends = expected.ends or [RAISED if expected.kind else CLEAN] * expected.ranks
    assert all(code in right for code, right in zip(job.codes, ends, strict=True)), str(job)
    for code, output in zip(job.codes, job.outputs, strict=True):
        assert code not in (0, 1) or "Ending it with status 70" not in output, str(job)


def assert_checked(job, function):
    expected = function.expected
    # A group whose making fails gets no wrapper, and so no greeting.
    assert "checking is on" in job.wait().output(0) or expected.kind == "invalid_call", str(job)
    if expected.kind:
        lines, first = inspect.getsourcelines(function)
        told = [rank for rank, code in enumerate(job.codes) if code in TOLD]
        own = range(first, first + len(lines))
        report = job.report(expected.kind, expected.suspects, expected.mentions, told, own)
        assert expected.blame in (None, report["blame"]), str(job)
        avoided = report["blame"] in ("gpu", "network", "host") and report["suspects"]
        assert report["suspect_hosts"] == ([socket.gethostname()] if avoided else []), str(job)
    else:
        assert job.reports == [], str(job)
    assert_ends(job, expected)


def harm_in(job):
    """What has become of a faulty program on plain NCCL."""
    if any("WRONG-RESULT-USED" in output for output in job.outputs):
        return "wrong"
    if any(map(job.running, range(len(job.codes)))):
        return "hangs" if all("JOB-STARTED" in output for output in job.outputs) else "starts"
    return "fails" if any(job.codes) else "none"


def skip_if_unfit(expected, gpus):
    if expected.needs_model and not gpus.modelled:
        pytest.skip("it needs the software GPU")
    if expected.skip or (gpus.count < expected.gpus and not gpus.modelled):
        pytest.skip(expected.skip or f"it needs {expected.gpus} GPUs")


@pytest.mark.parametrize("function", PROGRAMS)
def test_program(on_gpu, gpus, function):
    expected = function.expected
    skip_if_unfit(expected, gpus)

    def start(mode):
        script = Path(inspect.getfile(function))
        return on_gpu(mode, script, expected.ranks, PROGRAM=function.__name__, **expected.env)

    modes = expected.modes
    if gpus.modelled:
        modes = [modes[turn_of(function.__name__) % len(modes)]]
    control = None if expected.plain == "not run" else start("plain")
    for job in [start(mode) for mode in modes]:
        assert_checked(job, function)
    if control and expected.plain is None:
        assert_ends(control.wait(), expected)
    elif control:
        # Real NCCL may meet a fault in another way than the model does.
        harms = expected.plain.split("|") if gpus.modelled else ["wrong", "hangs", "fails"]
        time.sleep(HANG_S if harm_in(control) == "hangs" else 0)
        control.until(lambda: harm_in(control) in harms or harm_in(control) == "none", 20)
        assert harm_in(control) in harms, str(control)


@pytest.mark.parametrize(
    "function",
    [each for each in PROGRAMS if each.id.startswith(("faulty.", "blocked.", "devices."))],
)
def test_faulty_program_in_fresh_processes_under_predict(on_gpu, gpus, function):
    expected = function.expected
    skip_if_unfit(expected, gpus)
    if turn_of(function.__name__):
        pytest.skip("its turn is on the other NCCL backend")
    env = expected.env | {"PROGRAM": function.__name__, "WARM_ROUNDS": "4"}
    script = Path(inspect.getfile(function))
    assert_checked(
        on_gpu(expected.modes[-1], script, expected.ranks, hosts=2, fresh=True, **env), function
    )
