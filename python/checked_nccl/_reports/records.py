"""Makes records from the JSON that ranks write.

A field is a key, whose value is checked against the field's type. A key may be absent or null if
its field has a default.
"""

import functools
import json
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

FORMAT = 1
LARGEST_DOCUMENT = 64 << 20

_TYPES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
}
_Record = TypeVar("_Record")


class BadDocumentError(Exception):
    """The message goes after the document's name."""


def damaged(how: str) -> BadDocumentError:
    return BadDocumentError(f"is damaged: {how}")


def _checked(kind: type, key: str, value: Any) -> Any:
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise damaged(f'"{key}" should be {_TYPES.get(kind, "an object")}')
    if kind in (int, float) and not abs(value) < 1 << 64:
        raise damaged(f'"{key}" is out of range')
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

    def make(value: Any) -> Any:
        data, values = _checked(dict, key, value), []
        for name, part, default in parts:
            if default is MISSING and name not in data:
                raise damaged(f'"{name}" is missing')
            given = default is MISSING or data.get(name) is not None
            values.append(part(data[name]) if given else default)
        return kind(*values)

    return make


def record(kind: type[_Record], data: dict[str, Any]) -> _Record:
    made: _Record = _reader(kind, "")(data)  # type: ignore[arg-type]
    return made


def parse(text: bytes) -> dict[str, Any]:
    """Empty if the JSON is not an object."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadDocumentError(f"is cut short, or is not JSON: {error}") from error
    return data if isinstance(data, dict) else {}


def has_our_format(data: dict[str, Any]) -> bool:
    """A newer format is an error."""
    number = data.get("format")
    if type(number) is int and number > FORMAT:
        raise BadDocumentError(
            f"has format {number}, and this version reads {FORMAT}: upgrade checked_nccl"
        )
    return type(number) is int and number == FORMAT
