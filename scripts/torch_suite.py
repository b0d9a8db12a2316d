"""Runs PyTorch's own distributed tests with CHECKED_NCCL=1: on three CPU ranks, or on two GPUs.

    python scripts/torch_suite.py [--backend nccl] [--every N] [NAME ...]

It fails if a test that passes on the plain backend does not pass under the checker, unless it is
listed in scripts/torch_suite_expected.json with the reason; and if a listed one passes.
"""

import argparse
import collections
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

EXPECTED = Path(__file__).with_name("torch_suite_expected.json")
TEST_LIMIT_S = 100


def run_here(names: list[str], every: int, results: Path) -> None:
    sys.modules["triton"] = None  # type: ignore[assignment]  # Importing it starts CUDA.
    from torch.testing._internal import common_distributed, common_utils
    from torch.testing._internal.distributed import distributed_test as suite

    common_distributed.TIMEOUT_DEFAULT = TEST_LIMIT_S
    common_utils.SEED = 1234  # torch's own runner sets this from its command line.

    class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self) -> None:
            super().setUp()
            # Forking saves each rank from importing torch again.
            self._start_processes(multiprocessing.get_context("fork").Process)

    outcomes = {}
    for name in names or unittest.defaultTestLoader.getTestCaseNames(Suite)[::every]:
        result = unittest.TestResult()
        unittest.TestSuite([Suite(name)]).run(result)
        problems = [text for _, text in result.errors + result.failures]
        outcomes[name] = problems[0] if problems else "skipped" if result.skipped else "passed"
    results.write_text(json.dumps(outcomes))


def run(backend: str, names: list[str], every: int, *, checked: bool) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        env = os.environ | {
            "BACKEND": backend,
            "WORLD_SIZE": "3" if backend == "gloo" else "2",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # CUDA would not survive the forks.
            "NCCL_SOCKET_IFNAME": "lo",
            "TORCH_FR_DUMP_TEMP_FILE": "flight_recorder",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "CHECKED_NCCL": "1" if checked else "",
        }
        command = [sys.executable, __file__, *names, f"--every={every}", f"--results={results}"]
        done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(done.stderr)
        if checked and "checked_nccl: checking is on" not in done.stderr:
            sys.exit("checked_nccl is not installed, or did not turn itself on")
        outcomes: dict[str, str] = json.loads(results.read_text())
        return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Run PyTorch's distributed tests under the checker."
    )
    parser.add_argument("names", nargs="*", help="the tests to run (default: all)")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--every", type=int, default=1, help="run only one test in so many")
    parser.add_argument("--results", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.results:
        run_here(arguments.names, arguments.every, arguments.results)
        return 0

    expected = json.loads(EXPECTED.read_text())[arguments.backend]
    outcomes = run(arguments.backend, arguments.names, arguments.every, checked=True)
    failed = [name for name, outcome in outcomes.items() if outcome not in ("passed", "skipped")]
    plain = run(arguments.backend, failed, 1, checked=False) if failed else {}
    counts: collections.Counter[str] = collections.Counter()
    for name, outcome in outcomes.items():
        if name not in failed:
            verdict = "unexpected" if outcome == "passed" and name in expected else outcome
        elif plain[name] != "passed":
            verdict = "failing unchecked too"
        else:
            verdict = "differing as expected" if name in expected else "unexpected"
        counts[verdict] += 1
        if verdict == "unexpected":
            print(f"--- {name}\n{outcome}")
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(counts["unexpected"] > 0 or counts["passed"] == 0)


if __name__ == "__main__":
    sys.exit(main())
