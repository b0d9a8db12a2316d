"""Imports and includes run one way."""

import ast
import re

import pytest
from jobs import ROOT

pytestmark = pytest.mark.full_only

PACKAGE = ROOT / "python/checked_nccl"
LAYERS = [
    {"_handlers", "_observing", "_reports", "_stacks"},
    {"_C", "_findings"},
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


CORE = ["base", "call", "report", "values", "replicas", "protocol", "prediction"]
CORE += ["matching", "diagnosis"]
CORE += ["failure"]
RUNTIME = ["process", "monitor", "channel", "job"]
FOLDERS = [f"core/{name}" for name in CORE] + ["core", "os", "transport"]
FOLDERS += [f"runtime/{name}" for name in RUNTIME] + ["c10d", "cpp_api", "python"]
"""A folder of src may include only earlier ones."""


def sources():
    return [path for path in (ROOT / "src").rglob("*") if path.suffix in (".cpp", ".hpp")]


def test_a_folder_includes_only_those_below_it():
    edges = {
        (str(path.parent.relative_to(ROOT / "src")), folder)
        for path in sources()
        for folder in re.findall(r'#include "(.*)/', path.read_text())
    }
    assert ("runtime/channel", "runtime/monitor") in edges
    assert {(a, b) for a, b in edges if FOLDERS.index(a) < FOLDERS.index(b)} == set()
    assert ("core/diagnosis", "core/matching") not in edges, "a diagnosis must not see a live lane"


def test_no_class_has_a_friend():
    assert [path for path in sources() if re.search(r"^\s*friend ", path.read_text(), re.M)] == []


def test_every_sentence_has_its_evidence_written_down_and_a_test_without_it():
    codes = {code for path in sources() for code in re.findall(r'"(\w+)"_code', path.read_text())}
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/evidence.md").read_text(), re.M)
    tests = "".join(path.read_text() for path in ROOT.glob("test/cpp/core/evidence_*_test.cpp"))
    assert "dropped_step" in codes
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == codes
    assert codes - set(re.findall(r'"(\w+)"', tests)) == set()
