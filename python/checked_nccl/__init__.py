"""A c10d backend that stops mismatched and skipped collectives, and says where they are.

``init_process_group(backend="checked_nccl")`` needs no import. This package is for the rest.
"""

# `import torch` imports this package, so nothing here may import torch at the top.

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from checked_nccl import _native

if TYPE_CHECKING:
    from checked_nccl._errors import CollectiveError

__all__ = ["CollectiveError", "label", "register", "unchecked"]


def register(name: str, *, cpu: str | None = None, cuda: str | None = None) -> None:
    """Make ``name`` a backend that checks the calls of other backends, one for each device."""
    import torch  # noqa: F401  It loads the next module itself, and must get there first.

    from checked_nccl import _registry

    _registry.register(name, cpu=cpu, cuda=cuda)


def label(text: str) -> AbstractContextManager[None]:
    """Add ``text`` to the fingerprint of this thread's collectives. Labels nest."""
    if not isinstance(text, str):
        raise TypeError(f"checked_nccl.label takes a str, not {type(text).__name__}")
    return _marked(text, skip_checks=False)


def unchecked() -> AbstractContextManager[None]:
    """Count this thread's calls, but compare nothing except their op."""
    return _marked(None, skip_checks=True)


@contextmanager
def _marked(text: str | None, *, skip_checks: bool) -> Iterator[None]:
    _native.load()
    from checked_nccl import _C

    before = _C.swap_context(_C.extended_context(text, skip_checks, []))
    try:
        yield
    finally:
        _C.swap_context(before)


def __getattr__(name: str) -> object:
    if name == "CollectiveError":
        from checked_nccl._errors import CollectiveError

        return CollectiveError
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
