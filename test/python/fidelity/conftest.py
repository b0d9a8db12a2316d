import pytest


@pytest.fixture
def on_both(launch):
    """Run a correct program under the checker and on plain Gloo, and return the checked job."""

    def run(*args, **kwargs):
        jobs = [launch(*args, **kwargs), launch(*args, **kwargs | {"BACKEND": "gloo"})]
        jobs[1].wait().assert_clean()
        return jobs[0].wait().assert_clean()

    return run
