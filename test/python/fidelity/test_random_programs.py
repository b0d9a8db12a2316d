"""Random programs see under the checker just what they see on plain Gloo."""

import json
import os
from pathlib import Path

PROGRAM = Path(__file__).with_name("random_programs.py")
SEEDS = int(os.getenv("PROGRAM_SEEDS", "150"))

QUICK_EXIT = True


def test_random_programs_see_what_they_see_on_plain_gloo(launch, hosts):
    first = int(os.getenv("PROGRAM_FIRST", "0")) + (hosts - 1) * SEEDS
    seeds = {"FIRST_SEED": str(first), "SEEDS": str(SEEDS)}
    jobs = [
        launch(PROGRAM, 3, hosts=hosts, BACKEND=backend, **seeds)
        for backend in ("gloo", "checked_nccl")
    ]
    for job in jobs:
        assert "notice" not in "".join(job.wait().assert_clean().outputs), str(job)
    used = set()
    for rank in range(3):
        plain, checked = (json.loads((job.folder / f"seen{rank}.json").read_text()) for job in jobs)
        for seed, (expected, got) in enumerate(zip(plain, checked, strict=True), first):
            assert got == expected, f"seed {seed}, rank {rank}"
            used.update(got["used"])
    assert len(used) == 16, used
