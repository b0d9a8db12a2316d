"""How a rank ends after a report. The ranks are fresh processes, which have imported little."""

import contextlib
import pickle
import subprocess
import sys
import textwrap

from jobs import clean_environment

from checked_nccl.testing.forks import reserved_port
from gpu.conftest import SETTINGS


def test_the_flight_recorders_dump_imports_nothing_on_a_thread_of_the_checker(gpus, tmp_path):
    """The interpreter would end under such an import, and the rank would die of SIGSEGV."""
    source = """
        import sys, threading, time, torch
        from job import start

        class SlowDisk:
            def find_spec(self, name, path=None, target=None):
                if threading.current_thread() is not threading.main_thread():
                    print("IMPORTED", name)
                    time.sleep(0.01)

        rank, world = start()
        sys.meta_path.insert(0, SlowDisk())
        torch.distributed.all_reduce(torch.ones(4))
        torch.cuda.synchronize()
        torch.distributed.all_reduce(torch.ones(4 + rank))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    with contextlib.ExitStack() as stack:
        port = str(stack.enter_context(reserved_port()))
        env = clean_environment(**gpus.environment, **SETTINGS, GPUS=str(gpus.count))
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
        env |= {"BACKEND": "checked_nccl", "CHECKED_NCCL_LAUNCH": "gate"}
        ranks = []
        for rank in "01":
            process = subprocess.Popen(
                [sys.executable, "train.py"],
                cwd=tmp_path,
                env=env | {"RANK": rank},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=120)[0] for process in ranks]
    assert [process.returncode for process in ranks] == [1, 1], outputs
    for rank, output in enumerate(outputs):
        assert "checked_nccl: mismatch" in output and "IMPORTED" not in output
        assert pickle.loads((tmp_path / f"flight_recorder{rank}").read_bytes())["entries"][0][
            "frames"
        ]
