"""One rank of the doctor's self-test: `selftest.py RANK FOLDER DEVICE TRANSPORT...`.

It is run from a copy, because reports leave out the frames of this package.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import checked_nccl


def attempt(rank: int, device: torch.device) -> str:
    total = torch.full((4,), rank + 1.0, device=device)
    dist.all_reduce(total)
    if total.tolist() != [3.0] * 4:
        return f"a correct all_reduce gave {total.tolist()}"
    try:
        dist.all_reduce(torch.ones(4 + rank, device=device))
        dist.barrier()  # A GPU call that was launched ahead fails at the next one.
    except checked_nccl.CollectiveError as error:
        if error.report["kind"] == "mismatch" and Path(__file__).name in str(error):
            return "ok"
        return f"the planted mismatch got a wrong report: {error}"
    return "the planted mismatch was not caught"


def main(rank: int, folder: Path, device_type: str, transports: list[str]) -> None:
    device = torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device)
    for transport in transports:
        os.environ["CHECKED_NCCL_HOST_ID"] = f"host{rank}" if transport == "TCP" else ""
        store = (folder / f"{transport}.store".replace(" ", "-")).as_uri()
        dist.init_process_group("checked_nccl", store, timedelta(seconds=30), 2, rank)
        (folder / f"{transport}.{rank}").write_text(attempt(rank, device))
        dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4:])
