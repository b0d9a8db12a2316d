"""Check the installation, and test it on two ranks."""

import argparse
import contextlib
import os
import platform
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from importlib import metadata
from pathlib import Path

from checked_nccl import _policy
from checked_nccl._reports.wording import ending, printable
from checked_nccl._torch.base import native
from checked_nccl.cli.text import GREEN, RED, paint, show

_PACKAGE = Path(__file__).parent.parent
_LIMIT_S = 120
_LOG_LINES = 8
_SETTINGS = (
    "CHECKED_NCCL",
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "TORCH_DEVICE_BACKEND_AUTOLOAD",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 if all is well, and otherwise 1."


def _row(name: str, text: str, passed: bool | None = None) -> bool:
    mark = {True: paint("ok", GREEN, sys.stdout), False: paint("FAILED", RED, sys.stdout)}
    first, *rest = map(printable, text.split("\n"))
    show(f"{name:<16}{'' if passed is None else mark[passed] + ': '}{first}", sys.stdout)
    for line in rest:
        show(f"{'':<16}{line}", sys.stdout)
    return passed is not False


def _installation() -> bool:
    _row("checked_nccl", f"{metadata.version('checked_nccl')} in {_PACKAGE}")
    _row("python", f"{platform.python_version()} at {sys.executable}")
    with contextlib.suppress(OSError):  # Loading it says what is wrong.
        _row("built for torch", (_PACKAGE / "built_for.txt").read_text().partition("\n")[0])
    try:
        import torch
    except Exception as error:
        return _row("found torch", f"it cannot be imported: {error}", False)
    _row("found torch", f"{torch.__version__} in {Path(torch.__file__).parent}")
    try:
        native.load()
    except ImportError as error:
        return _row("compiled module", str(error), False)
    _row("compiled module", "it loads", True)
    from checked_nccl._torch.base.patches import PATCHES, attempt

    rows = dict.fromkeys(patch for listed in PATCHES.values() for patch in listed)
    unmet = [(patch, why) for patch in rows if (why := attempt(patch))]
    lines = [f"{why}, so {patch.lost or 'jobs cannot be checked'}" for patch, why in unmet]
    return _row("torch patches", "\n".join(lines) or "all apply", all(p.lost for p, _ in unmet))


def _devices() -> list[str]:
    """Print what there is, and return the device types on which two ranks can run."""
    import torch
    import torch.distributed as dist

    inner = ("gloo", "nccl", "ucc", "mpi")
    found = [name for name in inner if getattr(dist, f"is_{name}_available")()]
    registered = [name for name in dist.Backend.backend_list if name == "checked_nccl"]
    _row("backends", ", ".join(registered + found))
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    listed = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    _row("GPUs", f"{listed or 'none'}; torch was built {build}")
    if "nccl" in found:
        from checked_nccl import _C

        off = "not found, so GPU queues, values and replicas go unchecked on GPUs"
        _row("CUDA functions", "found" if _C.cuda_functions_found() else off)
    return ["cpu", "cuda"] if len(names) > 1 and "nccl" in found else ["cpu"]


def _transport() -> None:
    try:
        os.close(os.memfd_create("doctor"))
        within = "shared memory"
    except (OSError, AttributeError) as error:
        within = f"shared memory could not be made ({error})"
    interfaces = ", ".join(name for _, name in socket.if_nameindex())
    _row("transport", f"within a host: {within}\nbetween hosts: TCP; interfaces: {interfaces}")
    given = [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(_SETTINGS)]
    _row("settings", "\n".join(given) or "none")


def _run_ranks(folder: Path, arguments: list[str]) -> str:
    """Return how the ranks ended, with their last output, if that was not well."""
    program = shutil.copy(Path(__file__).with_name("selftest.py"), folder)
    # The user's settings stay, since a bad one is what a doctor should find.
    env = os.environ | {"CHECKED_NCCL_REPORT_DIR": "", "CHECKED_NCCL_TRACE": ""}
    if not _policy.enforced():  # The planted mismatch has to be raised.
        env["CHECKED_NCCL"] = "1"
    ranks = []
    try:
        for rank in range(2):
            with (folder / f"{rank}.log").open("wb") as log:
                command = [sys.executable, program, str(rank), str(folder), *arguments]
                ranks.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        deadline = time.monotonic() + _LIMIT_S
        statuses: list[int | None] = [None, None]
        while None in statuses and not any(statuses) and time.monotonic() < deadline:
            time.sleep(0.05)
            statuses = [process.poll() for process in ranks]
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    if statuses == [0, 0]:
        return ""
    rank = 1 if statuses[1] or statuses[0] == 0 else 0
    status = statuses[rank]
    lines = (folder / f"{rank}.log").read_text(errors="replace").splitlines()[-_LOG_LINES:]
    how = f"did not end in {_LIMIT_S} s" if status is None else ending(status)
    return "\n".join([f"rank {rank} {how}", *lines])


def _self_test(device: str) -> bool:
    transports = ["shared memory", "TCP"] if device == "cpu" else ["shared memory"]
    with tempfile.TemporaryDirectory() as name:
        crash = _run_ranks(Path(name), [device, *transports])
        well = not crash
        for transport in transports:
            answers = [path.read_text() for path in Path(name).glob(f"{transport}.[01]")]
            if complaints := [answer for answer in answers if answer != "ok"]:
                well = _row("self-test", f"{device}, {transport}: {complaints[0]}", False)
            elif len(answers) == 2:
                said = "two ranks summed correctly, and caught a planted mismatch"
                _row("self-test", f"{device}, {transport}: {said}", True)
    if crash:
        _row("self-test", f"{device}: {crash}", False)
    return well


def main(_options: argparse.Namespace) -> int:
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    if not _installation():
        return 1
    devices = _devices()
    _transport()
    results = [_self_test(device) for device in devices]
    return 0 if all(results) else 1
