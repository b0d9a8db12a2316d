"""Imports and includes run one way."""

import ast
import graphlib
import re
from collections import Counter

import pytest
from jobs import ROOT

pytestmark = pytest.mark.full_only

PACKAGE = ROOT / "python/checked_nccl"
LAYERS = [
    {"_handlers", "_policy", "_reports", "_stacks"},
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


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too."""
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {own for name in imported(path) for own in (name, name.rpartition(".")[0])}
        & modules.keys()
        for module, path in modules.items()
    }
    assert "checked_nccl._torch.base.native" in graph["checked_nccl._torch.base.blocks"]
    graphlib.TopologicalSorter(graph).prepare()
    order = ["base", "groups", "training"]
    parts = {
        (a.split(".")[2], b.split(".")[2])
        for a in graph
        for b in graph[a]
        if "._torch." in b and "._torch." in a
    }
    assert {(a, b) for a, b in parts if order.index(a) < order.index(b)} == set()


CORE = ["base", "call", "report", "protocol", "checks", "matching", "diagnosis", "failure"]
RUNTIME = ["process", "monitor", "gpu", "enforce", "channel", "job"]
C10D = ["describe", "cuda", "checks", "launch", "backend"]
FOLDERS = [f"core/{name}" for name in CORE] + ["core", "os", "transport/link", "transport/startup"]
FOLDERS += [f"runtime/{name}" for name in RUNTIME] + [f"c10d/{name}" for name in C10D]
FOLDERS += ["cpp_api", "python"]
"""A folder of src may include only earlier ones."""


def sources():
    return [path for path in (ROOT / "src").rglob("*") if path.suffix in (".cpp", ".hpp")]


def test_a_folder_includes_only_those_below_it():
    edges = {
        ("/".join(path.parent.relative_to(ROOT / "src").parts[:2]), "/".join(folder.split("/")[:2]))
        for path in sources()
        for folder in re.findall(r'#include "(.*)/', path.read_text())
    }
    assert ("runtime/channel", "runtime/monitor") in edges
    assert {(a, b) for a, b in edges if FOLDERS.index(a) < FOLDERS.index(b)} == set()
    assert ("core/diagnosis", "core/matching") not in edges, "a diagnosis must not see a live lane"


def test_no_folder_has_over_25_files():
    files = [path for part in ("src", "python") for path in (ROOT / part).rglob("*.*")]
    counts = Counter(path.parent for path in files if path.suffix != ".pyc")
    assert counts[ROOT / "src/core/matching"] > 0
    assert [folder for folder, count in counts.items() if count > 25] == []


def files_with(pattern, paths):
    return {str(p.relative_to(ROOT)) for p in paths if re.search(pattern, p.read_text())}


def test_only_the_enforcer_raises_aborts_exits_or_holds_a_signal():
    """A backend is aborted through the hook that only an enforcer's guard can hold."""
    acts = r"interpreter\(\)\.error\(|process_exit::|termination::|setenv\(|hooks\.abort"
    users = files_with(acts + "|<InterruptWatch>\\(", sources())
    assert {path.rpartition("/")[0] for path in users} == {"src/runtime/enforce", "src/os"}


def test_few_files_know_of_observe():
    """The others may ask whether the job is enforced."""
    knowing = files_with("(?i)observ", [*sources(), *PACKAGE.rglob("*.py")])
    assert "src/runtime/process/settings.cpp" in knowing
    assert len(knowing) <= 12, knowing


def test_no_class_has_a_friend():
    assert [path for path in sources() if re.search(r"^\s*friend ", path.read_text(), re.M)] == []


def test_every_sentence_has_its_evidence_written_down_and_a_test_without_it():
    codes = {code for path in sources() for code in re.findall(r'"(\w+)"_code', path.read_text())}
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/evidence.md").read_text(), re.M)
    tests = "".join(path.read_text() for path in ROOT.glob("test/cpp/core/evidence_*_test.cpp"))
    assert "dropped_step" in codes
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == codes
    assert codes - set(re.findall(r'"(\w+)"', tests)) == set()


def test_every_warning_and_notice_has_its_code_written_down():
    codes = {
        code for path in sources() for code in re.findall(r'"(\w+)"_finding', path.read_text())
    }
    table = (ROOT / "docs/reference.md").read_text().split("## Codes")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (?:`\w+` )?\| (`.*?) \|", table, re.M)
    assert "votes_lost" in codes
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == codes
