"""Runs an example's ranks on this machine, so that each example is one command."""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

LIMIT_S = 300


def join(ranks: int, parser: argparse.ArgumentParser | None = None) -> argparse.Namespace:
    """Start `ranks` copies of this script and exit; or, in one of those, join the job."""
    parser = parser or argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true", help="run the corrected twin")
    parser.add_argument("--backend", default=os.getenv("BACKEND", "checked_nccl"))
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        sys.exit(_start(ranks))

    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    import torch
    import torch.distributed as dist

    torch.manual_seed(0)
    dist.init_process_group(
        arguments.backend,
        os.getenv("INIT_METHOD"),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    return arguments


def _start(ranks: int) -> int:
    """Show rank 0's output only, as the others would repeat it."""
    with tempfile.TemporaryDirectory() as folder:
        common = {
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            **os.environ,
            "WORLD_SIZE": str(ranks),
            "INIT_METHOD": Path(folder, "store").as_uri(),
        }
        processes = [
            subprocess.Popen(
                [sys.executable, *sys.argv],
                env=common | {"RANK": str(rank)},
                stdout=subprocess.DEVNULL if rank else None,
                stderr=subprocess.STDOUT,
            )
            for rank in range(ranks)
        ]
        try:
            return max(abs(process.wait(LIMIT_S)) for process in processes)
        finally:
            for process in processes:
                process.kill()
