"""What the pytest process and the ranks of one test tell each other, through a folder."""

import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from checked_nccl.testing.expectation import Expectation


@dataclass
class Task:
    module: str
    file: str
    search_path: list[str]
    function: str
    arguments: bytes
    """From `pack`. They can be unpacked only once the module is imported."""
    backend: str | None
    timeout_s: float
    rewrite_asserts: bool
    traceback_style: Any
    show_locals: bool


@dataclass
class Result:
    outcome: Literal["running", "passed", "failed", "skipped", "xfailed"] = "running"
    summary: str = ""
    text: str = ""
    report: str | None = None
    """The text of the report, if the exception was the checker's."""
    expectations: list[Expectation] = field(default_factory=list)


def save(path: Path, value: Task | Result) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(value))
    partial.rename(path)


def load(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def parameters(*owners: object) -> Iterator[object]:
    """The values in the owners' `parametrize` marks, in an order that any process can repeat."""
    for owner in owners:
        marks = getattr(owner, "pytestmark", [])
        for mark in marks if isinstance(marks, list) else [marks]:
            if mark.name == "parametrize":
                rows = mark.args[1] if len(mark.args) > 1 else mark.kwargs.get("argvalues")
                yield from _flattened(rows)


def _flattened(value: object) -> Iterator[object]:
    yield value
    if isinstance(value, dict):
        value = list(value.items())
    elif isinstance(value, type({}.values()) | type({}.items())):
        value = list(value)
    if isinstance(value, list | tuple):  # So is a `pytest.param`.
        for item in value:
            yield from _flattened(item)


def pack(value: object, known: list[object]) -> bytes:
    """Functions among the `known` parameters go by position, as a lambda cannot be pickled."""
    positions = {id(each): index for index, each in enumerate(known) if callable(each)}

    class Packer(pickle.Pickler):
        def persistent_id(self, each: object) -> int | None:
            return positions.get(id(each))

    Packer(packed := io.BytesIO()).dump(value)
    return packed.getvalue()


def unpack(packed: bytes, known: list[object]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, position: int) -> object:
            return known[position]

    return Unpacker(io.BytesIO(packed)).load()
