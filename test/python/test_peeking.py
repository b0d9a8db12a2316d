"""The stack of a main thread that holds the GIL, which is read while that thread may run."""

import pytest
from calls.test_frames import NEEDS_GIL

pytestmark = pytest.mark.skipif(NEEDS_GIL, reason="this Python's frames need the GIL")

# Nothing gives up the GIL between the overwriting and the end of the process.
HOLDS_GIL = """
    import ctypes
    libc = ctypes.PyDLL(None)
    def {name}():
        code = sys._getframe().f_code
        words = (ctypes.c_size_t * (type(code).__basicsize__ // 8)).from_address(id(code))
        sys.setswitchinterval(3600)
        for field in {unmapped}:
            words[list(words).index(id(getattr(code, field)))] = 4096
        libc.sleep(3600)  # held
    rank, world = start(3)
    if rank == 1:
        {name}()
    dist.barrier()
"""


@pytest.mark.parametrize(
    "name", ["load", "caf\xe9", "\u8aad\u3080"], ids=["ascii", "latin", "wide"]
)
def test_the_report_names_the_line_that_holds_the_gil(run, name):
    job = run(HOLDS_GIL.format(name=name, unmapped=[]), 2, stuck=[1])
    (late,) = job.report("timeout", [1], ["holds the GIL"])["absent"]
    frame = late["stack"][0]
    assert frame["function"] == name
    assert job.script.read_text().splitlines()[frame["line"] - 1].endswith("# held")


@pytest.mark.parametrize("field", ["co_filename", "co_name", "co_linetable"])
def test_code_whose_memory_is_gone_does_not_crash_the_rank(run, field):
    """An unmapped address stands for an object that the thread frees while its stack is read."""
    job = run(HOLDS_GIL.format(name="load", unmapped=[field]), 2, stuck=[1])
    job.report("timeout", [1], ["has not reached this call"])
    assert job.running(1)
