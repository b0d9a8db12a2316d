"""Reads the reports and traces that ranks have saved, and checks every field that is used."""

import json
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

FORMAT = 1
LARGEST_FILE = 64 << 20
MOST_RANKS = 1 << 20

_T = TypeVar("_T")
_KINDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list"}


class BadFileError(Exception):
    """The message goes after the file's name."""


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    library: bool

    @property
    def place(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}"


Stack = tuple[Frame, ...]


def own_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the program's own, or else the innermost."""
    return next((frame for frame in stack if not frame.library), stack[0] if stack else None)


class Row(NamedTuple):
    """Ranks that did the same, in a report. Those that made no call have an empty `call`."""

    ranks: list[int]
    op: str
    call: str
    purpose: str
    stack: Stack


@dataclass
class Report:
    path: Path
    kind: str
    warning: bool
    suspects: list[int]
    group: str
    seq: int | None
    rows: list[Row]
    history: dict[int, list[Row]]
    text: str
    data: dict[str, Any]

    @property
    def id(self) -> str:
        return self.path.stem.removeprefix("report-")

    @property
    def headline(self) -> str:
        return self.text.partition("\n")[0]


class Call(NamedTuple):
    seq: int | None
    op: str
    call: str
    purpose: str
    stack: Stack
    site_key: str
    fingerprint: str
    vote: str
    label: str = ""
    peer: int | None = None
    bytes: int | None = None
    made_ns: int | None = None
    agreed_ns: int | None = None
    ended_ns: int | None = None


@dataclass
class Group:
    """One rank's record of one group."""

    id: str
    name: str
    device: str
    ranks: list[int]
    failed: bool
    calls: list[Call]


@dataclass
class Trace:
    path: Path
    job: str
    rank: int
    world_size: int
    host: str
    reports: list[str]
    saved_ns: int
    groups: list[Group]


@dataclass
class Saved:
    reports: list[Report] = field(default_factory=list)
    """Oldest first."""
    jobs: dict[str, dict[int, Trace]] = field(default_factory=dict)
    """Each job's traces, by rank."""
    problems: list[str] = field(default_factory=list)


def _checked(value: Any, key: str, kind: type[_T]) -> _T:
    if type(value) is not kind:
        raise BadFileError(f'is damaged: "{key}" should be {_KINDS.get(kind, "an object")}')
    if isinstance(value, int) and abs(value) >> 64:
        raise BadFileError(f'is damaged: "{key}" is out of range')
    return value


def _need(record: dict[str, Any], key: str, kind: type[_T]) -> _T:
    if key not in record:
        raise BadFileError(f'is damaged: "{key}" is missing')
    return _checked(record[key], key, kind)


def _maybe(record: dict[str, Any], key: str, kind: type[_T]) -> _T | None:
    value = record.get(key)
    return None if value is None else _checked(value, key, kind)


def _each(record: dict[str, Any], key: str, kind: type[_T]) -> list[_T]:
    items = _maybe(record, key, list) or []
    return [_checked(item, f"{key}[]", kind) for item in items]


def _stack(frames: list[Any]) -> Stack:
    return tuple(
        Frame(
            _need(frame, "file", str),
            _need(frame, "line", int),
            _need(frame, "function", str),
            bool(_maybe(frame, "library", bool)),
        )
        for frame in (_checked(frame, "stack[]", dict) for frame in frames)
    )


def _rows(record: dict[str, Any], key: str) -> list[Row]:
    return [
        Row(
            _each(row, "ranks", int),
            _maybe(row, "op", str) or "",
            _maybe(row, "call", str) or "",
            _maybe(row, "purpose", str) or "",
            _stack(_maybe(row, "stack", list) or []),
        )
        for row in _each(record, key, dict)
    ]


def _report(path: Path, data: dict[str, Any]) -> Report:
    history = _each(data, "history", dict)
    return Report(
        path=path,
        kind=_need(data, "kind", str),
        warning=_need(data, "severity", str) == "warning",
        suspects=_each(data, "suspects", int),
        group=_need(data, "group", str),
        seq=_maybe(data, "seq", int),
        rows=_rows(data, "calls") + _rows(data, "absent"),
        history={_need(past, "seq", int): _rows(past, "calls") for past in history},
        text=_need(data, "text", str),
        data=data,
    )


def _call(call: dict[str, Any], sites: list[Stack]) -> Call:
    site = _need(call, "site", int)
    if not 0 <= site < len(sites):
        raise BadFileError(f'is damaged: "site" is {site}, which is not in "sites"')
    return Call(
        seq=_maybe(call, "seq", int),
        op=_need(call, "op", str),
        call=_need(call, "call", str),
        purpose=_maybe(call, "purpose", str) or "",
        stack=sites[site],
        site_key=_need(call, "site_key", str),
        fingerprint=_need(call, "fingerprint", str),
        vote=_need(call, "vote", str),
        label=_maybe(call, "label", str) or "",
        peer=_maybe(call, "peer", int),
        bytes=_maybe(call, "bytes", int),
        made_ns=_need(call, "made_ns", int),
        agreed_ns=_maybe(call, "agreed_ns", int),
        ended_ns=_maybe(call, "ended_ns", int),
    )


def _trace(path: Path, data: dict[str, Any]) -> Trace:
    rank, world_size = _need(data, "rank", int), _need(data, "world_size", int)
    if rank < 0 or not 0 < world_size <= MOST_RANKS:
        raise BadFileError(f"is damaged: it claims to be from rank {rank} of {world_size}")
    sites = [_stack(frames) for frames in _each(data, "sites", list)]
    groups = [
        Group(
            id=_need(group, "id", str),
            name=_need(group, "name", str),
            device=_need(group, "device", str),
            ranks=_each(group, "ranks", int),
            failed=bool(_maybe(group, "failed", bool)),
            calls=[_call(call, sites) for call in _each(group, "calls", dict)],
        )
        for group in _each(data, "groups", dict)
    ]
    return Trace(
        path=path,
        job=_need(data, "job", str),
        rank=rank,
        world_size=world_size,
        host=_maybe(data, "host", str) or "",
        reports=_each(data, "reports", str),
        saved_ns=_need(data, "saved_ns", int),
        groups=groups,
    )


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
    if ours and data["format"] == FORMAT and ("kind" in data or "groups" in data):
        return _report(path, data) if "kind" in data else _trace(path, data)
    raise BadFileError("is not a report or a trace of checked_nccl")


def oldest_first(paths: Iterable[Path]) -> list[Path]:
    def age(path: Path) -> tuple[int, Path]:
        try:
            return path.stat().st_mtime_ns, path
        except OSError:  # Reading it will say why.
            return 0, path

    return sorted(paths, key=age)


def load(paths: Iterable[Path]) -> Saved:
    """Read what can be read. Copies of a file, as from several hosts, count once."""
    saved = Saved()
    for path in oldest_first(paths):
        try:
            found = read(path)
        except BadFileError as error:
            saved.problems.append(f"{path} {error}")
            continue
        if isinstance(found, Trace):
            traces = saved.jobs.setdefault(found.job, {})
            if found.saved_ns >= traces.get(found.rank, found).saved_ns:
                traces[found.rank] = found
        elif not any((old.id, old.text) == (found.id, found.text) for old in saved.reports):
            saved.reports.append(found)
    return saved


class NewReports:
    """Follows a folder while a job writes to it. What was there before is left out."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reports: list[Report] = []
        self.problems: list[str] = []
        self._seen = set(folder.glob("report*.json"))

    def look(self) -> list[Report]:
        fresh = set(self.folder.glob("report*.json")) - self._seen
        self._seen |= fresh
        saved = load(fresh)
        self.reports += saved.reports
        self.problems += saved.problems
        return self.reports

    @property
    def errors(self) -> list[Report]:
        return [report for report in self.reports if not report.warning]
