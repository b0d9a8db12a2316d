"""The store through which a job forms: who hosts it, and the wait for it."""

import contextlib
import os
import socket
import sys
import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from checked_nccl import _policy, _stacks
from checked_nccl._torch.base import frames, native, patches
from checked_nccl._torch.groups import registry

_CONNECT_S = 3


def _port(store: object) -> int | None:
    while issubclass(type(store), dist.PrefixStore):
        store = getattr(store, "underlying_store", None)
    return getattr(store, "port", None) if issubclass(type(store), dist.TCPStore) else None


def is_at(port: int, thread_id: int) -> bool:
    """Whether that is the default group's store, or one that the thread's innermost frame holds."""
    with contextlib.suppress(ValueError, KeyError):
        if _port(c10d._get_default_store()) == port:
            return True
    ident = next((t.ident for t in threading.enumerate() if _stacks.native_id(t) == thread_id), 0)
    frame = sys._current_frames().get(ident or 0)
    return frame is not None and port in map(
        _port, [*frame.f_locals.values(), *frame.f_globals.values()]
    )


def _launcher_hosts(port: int) -> bool:
    """torchrun's agent does."""
    return (os.getenv("TORCHELASTIC_USE_AGENT_STORE"), os.getenv("MASTER_PORT")) == (
        "True",
        str(port),
    )


def first_rank_hosts(store: dist.Store) -> bool:
    method, port = frames.of_init_process_group("init_method"), _port(store)
    return bool(port and str(method).startswith(("env:", "tcp:")) and not _launcher_hosts(port))


def _connect(host: str, port: int) -> str:
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        return str(error)
    return ""


def create(
    original: patches.Original,
    host: str,
    port: int,
    rank: int,
    size: int,
    timeout: timedelta,
    *rest: Any,
    **named: Any,
) -> Any:
    """Left to itself, torch waits here without a word of who or what is missing."""
    backend = frames.of_init_process_group("backend")
    served = c10d.BackendConfig(backend).get_device_backend_map().values() if backend else ()
    checked = any(registry.is_built_in(name) or name in registry.registered for name in served)
    if not checked or not _policy.read_for_job() or not 0 < port < 2**16:
        return original(host, port, rank, size, timeout, *rest, **named)
    native.load()
    from checked_nccl import _C

    server = None
    if rank == 0 and not _launcher_hosts(port):
        # The checker's own rendezvous waits for the others. Stores on one port share their server.
        size = 1
        server = original("127.0.0.1", port, rank, size, timeout, *rest, **named)
    _C.await_store(f"{host}:{port}", rank, timeout, lambda: _connect(host, port))
    store = original(host, port, rank, size, timeout, *rest, **named)
    del server
    return store
