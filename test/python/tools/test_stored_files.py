"""Reports and traces that an earlier version wrote."""

import html
import json
from collections import Counter
from pathlib import Path

import pytest

from tools.command import checked

pytestmark = pytest.mark.full_only

FORMAT_1 = Path(__file__).with_name("format1")


def load(folder, pattern):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(pattern))]


@pytest.mark.parametrize("kind", ["mismatch", "rank_lost", "deadlock", "timeout", "bad_value"])
def test_files_of_format_1_open_whole(kind, tmp_path):
    folder = FORMAT_1 / kind
    (report,) = load(folder, "report-*.json")
    done = checked("explain", folder, "--html", "page.html", "--perfetto", "out.json", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert report["text"] in done.stdout
    assert "warning" not in done.stdout
    assert report["text"] in html.unescape((tmp_path / "page.html").read_text())
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    shown = Counter(
        (e["pid"] - 1, e["args"]["call"]) for e in events if "call" in e.get("args", ())
    )
    stored = Counter(
        (trace["rank"], call["call"])
        for trace in load(folder, "trace-*.json")
        for group in trace["groups"]
        for call in group["calls"]
    )
    assert {rank for rank, _ in stored} == {0, 1, 2}
    assert shown == stored
