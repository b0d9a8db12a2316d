"""A process that imports torch once, then forks a rank for each request: seconds saved a test.

pytest's own process cannot be forked safely, since it may have started threads or CUDA.
"""

import contextlib
import gc
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

_CLOSING_S = 10


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A port that is bound but not listening, so only a server that asks for it can get it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class ServerGoneError(Exception):
    pass


class ForkServer:
    """Starts `python ARGUMENTS`, a program that calls `serve`."""

    def __init__(self, arguments: list[str], env: Mapping[str, str]) -> None:
        self._env = dict(env)
        self._socket, theirs = socket.socketpair()
        self._answers = self._socket.makefile()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *arguments], env=env, stdin=theirs.fileno(), start_new_session=True
            )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def fork(self, env: Mapping[str, str], cwd: Path, log: Path, task: str) -> int:
        """Return the pid of a new rank, which leads a session of its own."""
        changes = dict.fromkeys(self._env) | dict(env)
        pid: int = self._ask(env=changes, cwd=str(cwd), log=str(log), task=task)
        return pid

    def poll(self, pid: int) -> int | None:
        """Once it has given a status, it must not be asked about that rank again."""
        status: int | None = self._ask(poll=pid)
        return status

    def prepare(self, task: str, limit_s: float) -> None:
        self._ask(limit_s, prepare=task)

    def close(self) -> None:
        """Any rank that is left is killed."""
        self._answers.close()
        self._socket.close()
        try:
            self._process.wait(_CLOSING_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _ask(self, limit_s: float = 300, **request: object) -> Any:
        try:
            self._socket.settimeout(limit_s)
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            return json.loads(self._answers.readline())
        except BaseException as error:  # A late answer would be taken for that of the next request.
            self.close()
            if isinstance(error, OSError | ValueError):
                why = "did not answer in time" if isinstance(error, TimeoutError) else "has ended"
                raise ServerGoneError(f"the process that starts the ranks {why}") from None
            raise


def kill_rank(pid: int) -> None:
    """And the processes that it has started. It may not have made its session yet."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)


def _become_rank(request: dict[str, Any]) -> None:
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    os.chdir(request["cwd"])
    for name, value in request["env"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)


def serve(prepare: Callable[[str], object] = lambda _: None) -> str:
    """Return the task in each forked rank. The server itself exits when its client does."""
    ranks: set[int] = set()
    with socket.socket(fileno=os.dup(0)) as client, client.makefile() as requests:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        while line := _line(requests):
            request, answer = json.loads(line), None
            if "prepare" in request:
                prepare(request["prepare"])
            elif "poll" in request:
                pid, status = os.waitpid(request["poll"], os.WNOHANG)
                ranks.discard(pid)
                answer = os.waitstatus_to_exitcode(status) if pid else None
            else:
                gc.freeze()  # Or each rank's collector would touch, and so copy, all of torch.
                sys.stdout.flush()
                if (answer := os.fork()) == 0:
                    _become_rank(request)
                    return str(request["task"])
                ranks.add(answer)
            with contextlib.suppress(OSError):
                client.sendall(json.dumps(answer).encode() + b"\n")
    for pid in ranks:
        kill_rank(pid)
    os._exit(0)


def _line(requests: Any) -> str:
    try:
        return str(requests.readline())
    except OSError:  # A client that is killed with an answer unread resets the connection.
        return ""
