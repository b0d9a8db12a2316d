"""Reads the reports and traces that ranks have saved.

The records here describe the files: a field is a key, whose value is checked against the field's
type. A key may be absent or null if its field has a default.
"""

import functools
import json
import stat
from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

FORMAT = 1
LARGEST_FILE = 64 << 20
MOST_RANKS = 1 << 20

_TYPES = {str: "text", int: "a whole number", bool: "true or false", list: "a list"}


class BadFileError(Exception):
    """The message goes after the file's name."""


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    library: bool = False

    def __str__(self) -> str:
        installed = self.library and "-packages/" in self.file
        path = self.file.rpartition("-packages/" if installed else "/")[2]
        return f"{path}:{self.line} in {self.function}"


Stack = tuple[Frame, ...]


def own_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the program's own, or else the innermost."""
    return next((frame for frame in stack if not frame.library), stack[0] if stack else None)


@dataclass
class Row:
    """Ranks that did the same, in a report. Those that made no call have an empty `call`."""

    ranks: tuple[int, ...] = ()
    op: str = ""
    call: str = ""
    purpose: str = ""
    stack: Stack = ()
    parting: Stack = ()
    """The library frames from where its stack parts from another row's, outermost first."""
    thread: str = ""


@dataclass
class Past:
    seq: int
    calls: tuple[Row, ...] = ()


@dataclass
class Report:
    kind: str
    severity: str
    group: str
    text: str
    suspects: tuple[int, ...] = ()
    seq: int | None = None
    calls: tuple[Row, ...] = ()
    absent: tuple[Row, ...] = ()
    history: tuple[Past, ...] = ()
    path: Path = field(init=False)

    @property
    def warning(self) -> bool:
        return self.severity == "warning"

    @property
    def id(self) -> str:
        return self.path.stem.removeprefix("report-")

    @property
    def headline(self) -> str:
        return self.text.partition("\n")[0]


@dataclass
class Call:
    op: str
    call: str
    site_key: str
    fingerprint: str
    vote: str
    seq: int | None = None
    purpose: str = ""
    stack: Stack = ()
    """In a trace, it is looked up by `site`."""
    site: int | None = None
    label: str = ""
    peer: int | None = None
    bytes: int | None = None
    made_ns: int | None = None
    agreed_ns: int | None = None
    ended_ns: int | None = None
    thread: str = ""
    predicted: bool = False

    @property
    def passed(self) -> bool:
        """Whether it is known to fit the other ranks' calls, or has run as predicted."""
        ran = self.vote == "open" and self.predicted and self.ended_ns is not None
        return ran or self.vote in ("agreed", "apart")


@dataclass
class Group:
    """One rank's record of one group."""

    id: str
    name: str
    device: str
    ranks: tuple[int, ...] = ()
    failed: bool = False
    calls: tuple[Call, ...] = ()


@dataclass
class Trace:
    job: str
    rank: int
    world_size: int
    saved_ns: int
    host: str = ""
    reports: tuple[str, ...] = ()
    sites: tuple[Stack, ...] = ()
    groups: tuple[Group, ...] = ()

    def __post_init__(self) -> None:
        if self.rank < 0 or not 0 < self.world_size <= MOST_RANKS:
            raise _damaged(f"it claims to be from rank {self.rank} of {self.world_size}")
        for call in (call for group in self.groups for call in group.calls):
            if call.site is None or not 0 <= call.site < len(self.sites):
                raise _damaged(f'"site" is {call.site}, which is not in "sites"')
            call.stack = self.sites[call.site]


def _damaged(how: str) -> BadFileError:
    return BadFileError(f"is damaged: {how}")


def _checked(kind: type, key: str, value: Any) -> Any:
    if type(value) is not kind:
        raise _damaged(f'"{key}" should be {_TYPES.get(kind, "an object")}')
    if isinstance(value, int) and abs(value) >> 64:
        raise _damaged(f'"{key}" is out of range')
    return value


@functools.cache
def _reader(kind: Any, key: str) -> Callable[[Any], Any]:
    """Makes a value of this type from the JSON under `key`."""
    if get_origin(kind) is UnionType:  # With None, which is the field's default.
        return _reader(get_args(kind)[0], key)
    if get_origin(kind) is tuple:
        item = _reader(get_args(kind)[0], f"{key}[]")
        return lambda value: tuple(map(item, _checked(list, key, value)))
    if not (isinstance(kind, type) and is_dataclass(kind)):
        return functools.partial(_checked, kind, key)
    keys: list[Any] = [each for each in fields(kind) if each.init]
    parts = [(each.name, _reader(each.type, each.name), each.default) for each in keys]

    def record(value: Any) -> Any:
        data, values = _checked(dict, key, value), []
        for name, part, default in parts:
            if default is MISSING and name not in data:
                raise _damaged(f'"{name}" is missing')
            given = default is MISSING or data.get(name) is not None
            values.append(part(data[name]) if given else default)
        return kind(*values)

    return record


def read(path: Path) -> Report | Trace:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadFileError("is not a regular file")
        if status.st_size > LARGEST_FILE:
            raise BadFileError(f"is larger than the limit of {LARGEST_FILE >> 20} MiB")
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise BadFileError(f"cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise BadFileError(f"is cut short, or is not JSON: {error}") from error
    ours = isinstance(data, dict) and type(data.get("format")) is int
    if ours and data["format"] > FORMAT:
        raise BadFileError(
            f"has format {data['format']}, and this version reads {FORMAT}: upgrade checked_nccl"
        )
    if not ours or data["format"] != FORMAT or not data.keys() & {"kind", "groups"}:
        raise BadFileError("is not a report or a trace of checked_nccl")
    found: Report | Trace = _reader(Report if "kind" in data else Trace, "")(data)
    return found


def _age(path: Path) -> tuple[int, Path]:
    try:
        return path.stat().st_mtime_ns, path
    except OSError:  # Reading it will say why.
        return 0, path


class Saved:
    def __init__(self) -> None:
        self.reports: list[Report] = []
        """Oldest first."""
        self.jobs: dict[str, dict[int, Trace]] = {}
        """Each job's traces, by rank."""
        self.problems: list[str] = []

    @property
    def errors(self) -> list[Report]:
        return [report for report in self.reports if not report.warning]

    @property
    def traces(self) -> list[Trace]:
        return [job[rank] for job in self.jobs.values() for rank in sorted(job)]

    def load(self, paths: Iterable[Path]) -> None:
        """Read what can be read. Copies of a file, as from several hosts, count once."""
        for path in sorted(paths, key=_age):
            try:
                found = read(path)
            except BadFileError as error:
                self.problems.append(f"{path} {error}")
                continue
            if isinstance(found, Trace):
                traces = self.jobs.setdefault(found.job, {})
                if found.saved_ns >= traces.get(found.rank, found).saved_ns:
                    traces[found.rank] = found
                continue
            found.path = path
            if not any((old.id, old.text) == (found.id, found.text) for old in self.reports):
                self.reports.append(found)
