import itertools
import os
import shutil
import subprocess

import pytest
from jobs import Fresh, Job, Zygote

ABOUT_FRAMES = ("test_sites.py", "test_library_sites.py", "test_peeking.py", "test_exceptions.py")


def pytest_collection_modifyitems(items):
    """The brief run has what depends on torch's version, each in one configuration."""
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.gpu)
        elif item.get_closest_marker("interpreter") or not item.get_closest_marker("full_only"):
            item.add_marker(pytest.mark.brief)
            if item.path.name in ABOUT_FRAMES:
                item.add_marker(pytest.mark.interpreter)


@pytest.fixture(scope="session")
def zygotes():
    started = {}
    yield started
    for zygote in started.values():
        zygote.close()


@pytest.fixture
def launch(zygotes, tmp_path, request):
    """Start a job from a path or from source. `builtin` runs it as "gloo" with CHECKED_NCCL=1.

    `loaded_with` has the variables that must be set before torch is imported. A module whose
    tests are not about how a process ends sets QUICK_EXIT, which `zygote.py` explains.
    `fresh` ranks are not forked.
    """
    jobs = []
    numbers = itertools.count()
    quick = {"QUICK_EXIT": "1"} if getattr(request.module, "QUICK_EXIT", False) else {}

    def start(script, ranks=2, *, hosts=1, builtin=False, fresh=False, loaded_with=None, **env):
        at_import = (loaded_with or {}) | ({"CHECKED_NCCL": "1"} if builtin else {})
        key = tuple(at_import.items())
        if key not in zygotes and not fresh:
            zygotes[key] = Zygote(**at_import)
        folder = tmp_path / f"job{next(numbers)}"
        folder.mkdir()
        env = {"BACKEND": "gloo" if builtin else "checked_nccl", **quick, **env}
        starter = Fresh(**at_import) if fresh else zygotes[key]
        jobs.append(Job(starter, script, ranks, folder, env, hosts))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture
def run(launch):
    """The same, and wait for all the ranks but those that the program makes `stuck`."""
    return lambda *args, stuck=(), **kwargs: launch(*args, **kwargs).wait(stuck)


@pytest.fixture(
    params=[1, pytest.param(2, marks=pytest.mark.full_only)], ids=["one-host", "two-hosts"]
)
def hosts(request):
    return request.param


@pytest.fixture
def two_hosts():
    """Two network namespaces that a veth pair joins, and nothing else."""
    names = [f"checked-{os.getpid()}-{host}" for host in range(2)]

    def ip(command):
        return subprocess.run(["ip", *command.split()], capture_output=True, timeout=30).returncode

    if not shutil.which("ip") or ip(f"netns add {names[0]}"):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        assert ip(f"netns add {names[1]}") == 0
        assert ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}") == 0
        for host, name in enumerate(names):
            assert ip(f"-n {name} address add 192.0.2.{host + 1}/24 dev wire") == 0
            assert ip(f"-n {name} link set wire up") == ip(f"-n {name} link set lo up") == 0
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")
