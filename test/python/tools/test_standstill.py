"""What `explain` makes of notices, and of traces that were saved while ranks waited."""

import json

import pytest

from tools.command import HOSTILE, amend, call, frame, save_stall, wait
from tools.test_explain import assert_shows, explain

pytestmark = pytest.mark.full_only

AHEAD = "went ahead after all"


@pytest.fixture
def folder(tmp_path):
    return save_stall(tmp_path / "out")


def test_a_thousand_ranks_wait_for_one(tmp_path):
    output = explain(save_stall(tmp_path / "out", 1024, late=700))
    assert output.startswith("checked_nccl: the headline\n")
    assert_shows(
        output,
        "^who waited for whom at the stall, which was not the job's end: held up by rank 700$",
        r"^  rank 700 +had not come\n +at train.py:3 in main$",
        r'^  ranks 0-699,701-1023 +waited 31 s for rank 700\n.*, call 2 of group "default"\n.*:1 ',
    )
    assert AHEAD not in output
    assert len(output.splitlines()) < 30


@pytest.mark.parametrize("trace", ["none", "older than the wait"])
def test_a_rank_with_no_trace_of_that_moment_is_not_blamed(folder, trace):
    amend(folder, 2, saved_ns=2 * 10**18 - 40 * 10**9)
    if trace == "none":
        (folder / "trace-a1-rank2.json").unlink()
    output = explain(folder)
    assert_shows(
        output, "^  rank 2 +unknown", "^  ranks 0-1,3 .* whether rank 2 had come is not known"
    )
    assert "held up" not in output


def test_a_chain_is_followed_to_the_rank_that_waits_for_nobody(folder):
    recv = wait(None, 5, peer=3, call=f"recv({HOSTILE})", on_gpu=True)
    amend(folder, 2, reason="signal", signal="SIGTERM", waits=[recv])
    amend(folder, 3, waits=[], at=[frame("\x1b.py", 7)])
    amend(folder, 1, waits=[wait(2, waited_s=45)])
    output = explain(folder)
    assert_shows(
        output,
        "whom at SIGTERM: held up by rank 3$",
        r"^  rank 3 +had not come\n +at \\x1b.py:7",
        "^  ranks 0-1 +waited 31 s to 45 s for rank 2$",
        "^  rank 2 +waited 31 s on the GPU for rank 3$",
    )
    assert not set(output) & set("\x1b\x00\u202e")


def test_a_call_that_all_have_made_is_nobodys_fault(folder):
    for rank in range(4):
        amend(folder, rank, {"next_seq": 3, "calls": [call(2)]}, waits=[wait(2, matched=True)])
    output = explain(folder)
    assert_shows(output, "^  ranks 0-3 +waited 31 s in a call that every rank had made$")
    assert "held up" not in output and AHEAD not in output


def test_a_signal_while_no_rank_waits_shows_where_they_were(folder):
    for rank in range(4):
        amend(folder, rank, reason="signal", signal="SIGINT", waits=[])
    rows = r"  ranks 0-1,3 +was not waiting\n +at train.py:1 .*\n  rank 2 .*\n +at train.py:3 "
    assert_shows(explain(folder), f"^where ranks were at SIGINT\n\n{rows}")


@pytest.mark.parametrize(("vote", "ahead"), [("agreed", True), ("refused", False)])
def test_a_notice_whose_call_went_ahead(folder, vote, ahead):
    for rank in range(4):
        group = {"next_seq": 3, "calls": [call(2, vote=vote)]}
        amend(folder, rank, group, reason="exit", waits=[])
    output = explain(folder)
    assert (AHEAD in output) == ahead
    assert "who waited" not in output


def test_notices_alone_are_shown_once_each(folder):
    for trace in folder.glob("trace*"):
        trace.unlink()
    later = json.loads((folder / "notice-a1-first.json").read_text()) | {"text": "a later one"}
    (folder / "notice-a1-latest.json").write_text(json.dumps(later))
    output = explain(folder, "out", "--html=page.html")
    assert (output.count("the headline"), output.count("a later one")) == (1, 1)
    assert AHEAD not in output
