"""A process that imports torch once, then forks a rank for each request: seconds saved a test.

pytest's own process cannot be forked safely, since it may have started threads or CUDA.
"""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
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
        self._server, theirs = Pipe()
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
        return int(self._ask("fork", (changes, cwd, log, task)))

    def poll(self, pid: int) -> int | None:
        """Once it has given a status, it must not be asked about that rank again."""
        status: int | None = self._ask("poll", pid)
        return status

    def prepare(self, task: str, limit_s: float) -> None:
        self._ask("prepare", task, limit_s)

    def close(self) -> None:
        """Any rank that is left is killed."""
        self._server.close()
        try:
            self._process.wait(_CLOSING_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _ask(self, verb: str, argument: object, limit_s: float = 300) -> Any:
        try:
            self._server.send((verb, argument))
            if not self._server.poll(limit_s):
                raise TimeoutError
            return self._server.recv()
        except BaseException as error:  # A late answer would be taken for that of the next request.
            self.close()
            if isinstance(error, OSError | EOFError):
                why = "did not answer in time" if isinstance(error, TimeoutError) else "has ended"
                raise ServerGoneError(f"the process that starts the ranks {why}") from None
            raise


def kill_rank(pid: int) -> None:
    """And the processes that it has started. It may not have made its session yet."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)


def _become_rank(env: dict[str, str | None], cwd: Path, log: Path, task: str) -> str:
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    os.chdir(cwd)
    for name, value in env.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    return task


def serve(prepare: Callable[[str], object] = lambda _: None) -> str:
    """Return the task in each forked rank. The server itself exits when its client does."""
    ranks: set[int] = set()
    with Connection(os.dup(0)) as client:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        while True:
            try:
                (verb, argument), answer = client.recv(), None
            except (EOFError, OSError):  # A client that dies with an answer unread resets the pipe.
                break
            if verb == "prepare":
                prepare(argument)
            elif verb == "poll":
                pid, status = os.waitpid(argument, os.WNOHANG)
                ranks.discard(pid)
                answer = os.waitstatus_to_exitcode(status) if pid else None
            else:
                gc.freeze()  # Or each rank's collector would touch, and so copy, all of torch.
                sys.stdout.flush()
                if (answer := os.fork()) == 0:
                    return _become_rank(*argument)
                ranks.add(answer)
            with contextlib.suppress(OSError):
                client.send(answer)
    for pid in ranks:
        kill_rank(pid)
    os._exit(0)
