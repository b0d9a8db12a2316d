"""The package's imports run one way."""

import ast

import pytest
from jobs import ROOT

pytestmark = pytest.mark.full_only

PACKAGE = ROOT / "python/checked_nccl"
LAYERS = [
    {"_reports", "_stacks"},
    {"_C"},
    {"_leaving"},
    {"_torch"},
    {"__init__"},
    {"_autoload"},
    {"cli", "testing"},
    {"__main__"},
]
"""A part may import only those of earlier layers."""
LAYER = {part: number for number, parts in enumerate(LAYERS) for part in parts}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports():
    """Each part, with the first two words of a name that it imports."""
    for path in [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyi")]:
        part = path.relative_to(PACKAGE).parts[0].partition(".")[0]
        for name in imported(path):
            yield part, *f"{name}.".split(".")[:2]


def test_a_part_imports_only_those_below_it():
    edges = {
        (part, other if other in LAYER else "__init__")
        for part, package, other in imports()
        if package == "checked_nccl"
    }
    assert ("cli", "_reports") in edges
    assert {(a, b) for a, b in edges if a != b and LAYER[a] <= LAYER[b]} == set()
