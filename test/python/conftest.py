import itertools

import pytest
from jobs import Job, Zygote


def pytest_collection_modifyitems(items):
    """The brief run has what depends on torch's version, each in one configuration."""
    slow = ("test_frameworks", "test_torch_suite", "test_control_plane", "test_liveness")
    slow += ("test_tool_explain", "test_tool_page", "test_tool_plugin", "test_tool_run")
    slow += ("test_devices",)
    variants = ("two-hosts", "-gate", "-watch", "-builtin", "-values")
    for item in items:
        left_out = item.path.stem in slow or any(word in item.name for word in variants)
        if not left_out or "longer_timeout" in item.name:
            item.add_marker(pytest.mark.brief)


@pytest.fixture(scope="session")
def zygotes():
    started = {}
    yield started
    for zygote in started.values():
        zygote.close()


@pytest.fixture
def launch(zygotes, tmp_path):
    """Start a job from a path or from source. `builtin` runs it as "gloo" with CHECKED_NCCL=1."""
    jobs = []
    numbers = itertools.count()

    def start(script, ranks=2, *, hosts=1, builtin=False, **env):
        if builtin not in zygotes:
            zygotes[builtin] = Zygote(**({"CHECKED_NCCL": "1"} if builtin else {}))
        folder = tmp_path / f"job{next(numbers)}"
        folder.mkdir()
        env = {"BACKEND": "gloo" if builtin else "checked_nccl", **env}
        jobs.append(Job(zygotes[builtin], script, ranks, folder, env, hosts))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture
def run(launch):
    """The same, and wait for all the ranks but those that the program makes `stuck`."""
    return lambda *args, stuck=(), **kwargs: launch(*args, **kwargs).wait(stuck)


@pytest.fixture(params=[1, 2], ids=["one-host", "two-hosts"])
def hosts(request):
    return request.param
