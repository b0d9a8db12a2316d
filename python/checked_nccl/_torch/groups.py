"""Puts the checker into a process group while torch makes it."""

import functools
import sys
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from checked_nccl import _C, _leaving
from checked_nccl._torch import inner as _inner
from checked_nccl._torch import registry

BackendType = dist.ProcessGroup.BackendType


@dataclass
class _World:
    job: _C.Job | None = None
    whole: bool = False
    """The default group is checked, so the job knows every rank."""
    fresh_keys: bool = False
    """The inner backends' keys in the store are new for each job."""
    kept_store: dist.Store | None = None


_world = _World()


def keep_store() -> None:
    """Keep the store of a failed job up, until the program has made its next one.

    All ranks get an error at the same moment. If they start again on the same port, the quick ones
    would connect to rank 0's old server just before it closes; kept, it is shared instead.
    """
    if _world.whole and _world.fresh_keys and dist.is_initialized():
        _world.kept_store = dist.distributed_c10d._get_default_store()


def latest_job() -> _C.Job:
    """The running job, or else the one that has ended."""
    if _world.job is None:
        raise RuntimeError("checked_nccl: this process has made no checked group")
    return _world.job


def _running_job() -> _C.Job | None:
    return _world.job if _world.job and not _world.job.over else None


def note_creation(name: str, members: list[int]) -> None:
    if job := _running_job():
        job.note_creation(name, members)


def checked_backend(group: dist.ProcessGroup, device: torch.device) -> Any:
    """The group's checker for this device, or None."""
    if all(served.type != device.type for served in group._device_types):
        return None
    backend = group._get_backend(device)
    return backend if isinstance(backend, _C.ProcessGroupChecked) else None


def register_gloo(group: dist.ProcessGroup, device: torch.device, checked: Any) -> None:
    """DDP casts a group's GLOO backend to ProcessGroupGloo, so that one must be the real thing."""
    group._register_backend(device, BackendType.GLOO, checked.inner)
    group._register_backend(device, BackendType.CUSTOM, checked)


def share_barriers(group: dist.ProcessGroup) -> None:
    """torch gives the barriers of a group that has no `device_id` to its CPU backend."""
    cpu, gpu = (checked_backend(group, torch.device(device)) for device in ("cpu", "cuda"))
    if cpu is not None and gpu is not None:
        cpu.share_barriers(gpu)


@dataclass
class NewGroup:
    """One group in the making: `open`, then `make` and `attach` its backends, then `finish`."""

    name: str
    description: str
    members: list[int]
    """Global ranks; empty for the default group, as torch has it."""
    index: int
    size: int
    store: dist.Store
    timeout: timedelta
    inner: dict[str, str]
    """The inner backend's name for each device type."""
    device_id: torch.device | None = None
    options: Any = None
    """The program's `pg_options`."""
    like_nccl: bool = False
    """It stands in for a group made as "nccl", although it may serve CPU tensors too."""
    fresh_keys: bool = False
    """The caller will put `meeting_id` into the inner backends' keys."""
    meeting_id: int = 0
    _channels: dict[str, _C.Channel] = field(default_factory=dict)
    _checkers: dict[str, Any] = field(default_factory=dict)
    _gloo_address: str = ""
    _agreed: bool = False
    """The members have agreed on making it."""
    _late_gpu: torch.device | None = None
    """NCCL would connect on this as it is made, but not every rank has begun to use a GPU."""

    def open(self) -> None:
        settings = _C.Settings()
        default = not self.members
        members = self.members or list(range(self.size))
        rank = members[self.index]
        job = None if default else _running_job()
        if job is None:
            self._greet(settings, first=self.index == 0)
        if settings.enabled is False:
            if default:
                settings.compare(self.store, members, rank, self.timeout)
            return
        if job is None:
            job = _world.job = _C.Job(rank, settings)
            _world.whole, _world.fresh_keys, _world.kept_store = default, self.fresh_keys, None
            _leaving.watch_exit()
        nccl = [backend.startswith("nccl") for backend in self.inner.values()]
        if any(nccl):
            _C.skip_watchdog_abort()
        if default or not _world.whole:
            job.meet(self.store, members, self.timeout, any(nccl), not all(nccl))
        self.meeting_id, self._gloo_address = job.meeting_id, job.gloo_address

        def open_channel(device: str, backend: str) -> _C.Channel:
            # Making a Gloo group waits for all its members anyway. Making an NCCL group does not.
            blocks = backend == "gloo"
            timeout = registry.timeout_for(backend, self.timeout)
            return job.open(self.name, self.description, device, members, timeout, blocks)

        for device, backend in self.inner.items():
            if backend not in self._channels:
                self._channels[backend] = open_channel(device, backend)
        # A backend cannot be woken while it connects, so the members first agree in another lane.
        gpu = _inner.eager_gpu(self.inner.get("cuda", ""), self.device_id, self.options, rank)
        if gpu or ("gloo" in self._channels and not default):
            self._agree(open_channel("", "gloo"), gpu)

    def _agree(self, lane: _C.Channel, gpu: torch.device | None) -> None:
        may_need_no_gpu = self.like_nccl and "cpu" in self.inner and not self.device_id
        may_wait = may_need_no_gpu and self.options is None and _inner.can_connect_late()
        ready = not may_wait or _C.gpu_in_use()
        try:
            all_ready = lane.agree_on_creation(self.store, self.name, gpu if ready else None, ready)
        finally:
            lane.abandon()
        self._agreed, self._late_gpu = True, None if all_ready else gpu

    def make(self, backend: str, common: Any, options: Any, split_from: Any) -> Any:
        if backend == "gloo" and self._gloo_address:
            return _inner.make_gloo_at(self._gloo_address, common)
        if backend == self.inner.get("cuda") and self._late_gpu:
            return _inner.make_unconnected(backend, common, options)
        return _inner.make(backend, common, options, split_from)

    def finish(self) -> None:
        """Wait for all members to connect, as one that left now would break Gloo for the rest."""
        if "gloo" in self._channels:
            self._channels["gloo"].agree_on_creation(None, self.name, None, None)

    def _greet(self, settings: _C.Settings, *, first: bool) -> None:
        lines = [f"warning: {warning}" for warning in settings.warnings]
        if first:
            # Gloo can take CUDA tensors too, which few programs mean it to.
            shown = [pair for pair in self.inner.items() if pair[0] == "cpu" or pair[1] != "gloo"]
            over = ", ".join(" over ".join(pair) for pair in shown or self.inner.items())
            state = "off (CHECKED_NCCL=0)" if settings.enabled is False else "on"
            lines.append(f"checking is {state}: {over}")
        if sys.stderr is not None:
            sys.stderr.write("".join(f"checked_nccl: {line}\n" for line in lines))
            sys.stderr.flush()

    def wrap(self, device: str, inner: Any) -> Any:
        """The checker for `inner`; or `inner` itself where checking is off."""
        backend = self.inner.get(device)
        if backend is None or backend not in self._channels:
            return inner
        if backend not in self._checkers:
            # The checker takes the place of the wrapper that TORCH_DISTRIBUTED_DEBUG=DETAIL adds.
            inner = getattr(inner, "wrapped_pg", inner)
            channel = self._channels[backend]
            beside_nccl = self.like_nccl and device == "cpu"
            for_child = None
            if beside_nccl and backend == "gloo":  # torch would split it with NCCL's options.
                for_child = functools.partial(_inner.gloo_options, inner)
            checker = self._checkers[backend] = _C.ProcessGroupChecked(
                inner, channel, backend, device, self.store, beside_nccl, for_child
            )
            if checker.over_nccl and len(self.members) > 1 and not self._agreed:
                checker.claim_name_late(self.name, self.description)
        return self._checkers[backend]

    def attach(self, group: dist.ProcessGroup, device: torch.device, kind: Any, inner: Any) -> None:
        backend = self.wrap(device.type, inner)
        if backend is not inner and kind == BackendType.GLOO:
            register_gloo(group, device, backend)
        else:
            group._register_backend(device, kind, backend)
        if device.type == "cuda" and self._late_gpu:
            _inner.allow_connecting(inner)
            backend.connect_late(self._late_gpu)

    def abandon(self) -> None:
        """Close what `open` opened, because making the group has failed."""
        for channel in self._channels.values():
            channel.abandon()
