"""The hooks that pytest calls. They do nothing, and import nothing, for a test with no marker."""

import sys
from typing import TYPE_CHECKING

import pytest

from checked_nccl.testing import FAIL_ON, MARKER

if TYPE_CHECKING:
    from checked_nccl.testing.forks import ForkServer

_SERVER: "pytest.StashKey[ForkServer]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    about = f"error or warning: the least finding that fails a test with {MARKER}"
    parser.addoption(f"--{FAIL_ON.replace('_', '-')}", metavar="SEVERITY", help=about)
    parser.addini(FAIL_ON, about, default="error")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARKER}(count, *more, backend='checked_nccl', timeout=60, env={{}}, "
        "fail_on='error'): "
        "run the test on that many ranks, with their collectives checked",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker(MARKER)
    if marker and len(marker.args) > 1:
        metafunc.fixturenames.append(MARKER)
        metafunc.parametrize(MARKER, marker.args, ids=lambda count: f"{count}ranks")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker(MARKER):
        # pytest leaves these to unittest, which would run them in this process.
        case = getattr(sys.modules.get("unittest"), "TestCase", ())
        if isinstance(getattr(item, "instance", None), case):
            pytest.fail(f"{MARKER} cannot run a method of a unittest.TestCase", pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    marker = pyfuncitem.get_closest_marker(MARKER)
    if marker is None:
        return None
    from checked_nccl.testing import job

    options = job.Options.of(pyfuncitem, marker)
    config = pyfuncitem.config
    if _SERVER not in config.stash or not config.stash[_SERVER].running:
        config.stash[_SERVER] = job.start_server()
        config.add_cleanup(config.stash[_SERVER].close)
    job.run(pyfuncitem, options, config.stash[_SERVER])
    return True
