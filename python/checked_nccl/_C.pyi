from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_Frames = list[tuple[str, int, str]]
_Raised = tuple[str, _Frames]

class Context: ...

class Settings:
    enabled: bool | None
    warnings: list[str]
    def compare(
        self, store: dist.Store, members: list[int], rank: int, timeout: timedelta, /
    ) -> None: ...

class Job:
    over: bool
    meeting_id: int
    def __init__(self, rank: int, settings: Settings, /) -> None: ...
    def stats(self) -> str: ...
    def save_trace(self, folder: bytes | None, /) -> bytes: ...
    def note_creation(self, name: str, members: list[int], /) -> None: ...
    def meet(self, store: dist.Store, members: list[int], timeout: timedelta, /) -> None: ...
    def open(
        self,
        name: str,
        description: str,
        device: str,
        members: list[int],
        timeout: timedelta,
        check_creation: bool,
        /,
    ) -> Channel: ...

class Channel:
    def agree_on_creation(
        self, store: dist.Store | None, name: str, gpu: torch.device | None, /
    ) -> None: ...
    def abandon(self) -> None: ...
    def set_purpose(self, text: str, model: str, phase: str, /) -> None: ...
    def set_model(
        self,
        name: str,
        forwards: int,
        unsynced: int,
        steps: int,
        dropped: int,
        in_no_sync: bool,
        evaluating: bool,
        unused: list[str],
        twice: list[str],
        /,
    ) -> None: ...
    def drop_model(self, name: str, /) -> None: ...
    def report_unreduced(self, why: str, frames: _Frames | None, /) -> None: ...

class ProcessGroupChecked:
    inner: Any
    channel: Channel
    def __init__(
        self,
        inner: Any,
        channel: Channel,
        backend: str,
        device: str,
        store: dist.Store,
        barrier_waits_for_gpu: bool,
        /,
    ) -> None: ...

def configure(
    hidden_folders: list[str],
    stdlib: str,
    main_thread: int,
    error_type: type[BaseException],
    current_exception: Callable[[], _Raised | None],
    threads: Callable[[], list[tuple[int, bool, bool, _Frames]]],
    fsdp_purpose: Callable[[], str],
    non_finite_gradients: Callable[[bytes], list[str]],
    /,
) -> None: ...
def announce(raised: _Raised | None, /) -> None: ...
def leave(raised: _Raised | None, /) -> bool: ...
def retire() -> None: ...
def fail_exit_status() -> None: ...
def report_for(text: str, /) -> str | None: ...
def extended_context(
    label: str | None, unchecked: bool, parameters: Sequence[tuple[str, torch.Tensor]], /
) -> Context: ...
def context_with_values(finite: bool, result: bool, untouched: bool, every: int, /) -> Context: ...
def set_loss_is_scaled(scaled: bool, /) -> None: ...
def cuda_functions_found() -> bool: ...
def swap_context(context: Context | None, /) -> Context | None: ...
