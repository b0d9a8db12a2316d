"""What the programs share. Each is a function, which PROGRAM names when its file is run."""

import os
import time
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from job import take_gpu

# A rank's right exit statuses.
CLEAN = (0,)
RAISED = (1,)
ENDED = (70,)
"""No error could reach it."""
TOLD = RAISED + ENDED
"""It may be blocked while NCCL connects, which only a peer's end can break off."""
KILLED = (-9,)

NEW_BACKEND = torch.__version__ >= "2.15"


@dataclass(frozen=True)
class Expected:
    ranks: int = 2
    kind: str | None = None
    """That of the report, or several joined by "|". A line that ends in `# blame` must be in it."""
    ends: tuple = ()
    """The statuses for each rank. By default CLEAN, or RAISED where there is a report."""
    suspects: list | None = None
    mentions: tuple = ()
    blame: str | None = None
    plain: str | None = None
    """On plain NCCL it "hangs", is "wrong", "fails" or is "not run". None: it ends as above."""
    gpus: int = 1
    """How many it needs. Ranks share them where there are fewer than ranks."""
    needs_model: bool = False
    """Only the software GPU can bring its fault about."""
    skip: str | bool = False
    """Why it cannot run on this torch."""
    modes: tuple = ("named", "builtin")
    """Whether it is checked by name, with CHECKED_NCCL=1, or both."""
    env: dict = field(default_factory=dict)


def program(**expected):
    def mark(function):
        env = {key: expected.pop(key) for key in list(expected) if key.isupper()}
        if (gpus := expected.get("gpus", 1)) > 1:
            env |= {"GPUS": str(gpus), "SOFTGPU_DEVICES": str(gpus)}
        function.expected = Expected(**expected, env=env)
        return function

    return mark


def init(timeout_s=60, backend=None, **options):
    timeout = timedelta(seconds=timeout_s) if timeout_s else None
    dist.init_process_group(backend or os.environ["BACKEND"], **{"timeout": timeout} | options)
    print("JOB-STARTED")
    return dist.get_rank(), dist.get_world_size()


def start(bind=False, **options):
    gpu = take_gpu()
    torch.manual_seed(0)
    return init(device_id=gpu if bind else None, **options)


def start_again(**options):
    os.environ["MASTER_PORT"] = os.environ["SPARE_PORT"]
    return start(**options)


def own_gpu():
    return torch.device("cuda", torch.cuda.current_device())


def backend():
    return dist.group.WORLD._get_backend(torch.device("cuda"))


def contexts():
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]


def full(value, size=4, **options):
    return torch.full((size,), float(value), device="cuda", **options)


def warm(*groups):
    """Gets the first collective, which blocks its thread, out of the way."""
    # With more rounds than one, the program's own all_reduce is then predicted.
    for group in (groups or (None,)) * int(os.getenv("WARM_ROUNDS", "1")):
        dist.all_reduce(full(1), group=group)
    # Loading a kernel waits for the GPU, so its first use behind a stuck call would block.
    full(1).sum().item()


def announce(event):
    """Through a file, since a rank that waits on the store would need rank 0 to stay."""
    with open(f"{event}.{os.environ['RANK']}", "w"):
        pass


def await_event(event, *ranks):
    until(lambda: all(os.path.exists(f"{event}.{rank}") for rank in ranks))


def await_report():
    folder = os.environ["CHECKED_NCCL_REPORT_DIR"]
    until(lambda: os.path.isdir(folder) and any("report" in name for name in os.listdir(folder)))
    time.sleep(0.5)  # It may be a peer's copy.


def until(condition):
    limit = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.02)


def use(tensor):
    """In a faulty program, no rank may get past this."""
    total = tensor.sum().item()
    print("WRONG-RESULT-USED", total)


def main(functions):
    functions[os.environ["PROGRAM"]]()
    if dist.is_initialized():
        dist.destroy_process_group()
