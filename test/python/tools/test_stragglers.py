"""Which rank the others wait for: the rule, and then real jobs through all three commands."""

import sys
import textwrap

import pytest
from jobs import LIMIT_S

from checked_nccl._reports import stragglers
from checked_nccl._reports.saved import Waiting, WaitingSite
from checked_nccl._reports.stragglers import GroupWaiting, RankWaiting
from tools.command import amend, line_of, save_stall, started, status_when, waiting
from tools.test_explain import assert_shows, explain
from tools.test_run import FORKER, START
from tools.test_traces import traces

pytestmark = pytest.mark.full_only
QUICK_EXIT = True


def find(**groups):
    """A group has each member's seconds of 100, or its `Waiting`, or None if that is not known."""
    ranks = []
    for id, members in groups.items():
        for rank, time in (
            members if isinstance(members, dict) else dict(enumerate(members))
        ).items():
            if time is not None:
                own = time if isinstance(time, Waiting) else Waiting(100, time)
                group = GroupWaiting(id, id.rstrip("0123456789"), len(members), own)
                ranks.append(RankWaiting(rank, (group,)))
    return stragglers.find(ranks)


@pytest.mark.parametrize(
    ("times", "named"),
    [
        pytest.param([41, 42, 1, 43], [([2], 41)], id="one"),
        pytest.param([0, 12], [([0], 12)], id="of-two"),
        pytest.param([30, 30, 2, 0], [([2, 3], 28)], id="half-of-the-ranks"),
        pytest.param([60, 40, 20, 0], [([3], 40)], id="the-last-of-a-slope"),
        pytest.param([41, 41, 1, None], [([2], 40)], id="one-unknown"),
        pytest.param([1, 2, 1, 2], [], id="in-step"),
        pytest.param([0, 0], [], id="no-waiting"),
        pytest.param([75, 75, 75, 75], [], id="turns"),
        pytest.param([40, 60], [], id="uneven-turns"),
        pytest.param([9, 9, 0], [], id="a-small-share"),
        pytest.param([Waiting(2, 0.9), Waiting(2, 0)], [], id="under-a-second"),
        pytest.param([50, 0, 0, 0], [], id="one-rank-is-early"),
        pytest.param([41, 1, None, None], [], id="too-many-unknown"),
        pytest.param([Waiting(10, 3), Waiting(10, 3), Waiting(90, 3)], [], id="one-exits-later"),
        pytest.param([Waiting(100, 30), Waiting(100, 30), Waiting(40, 12)], [], id="a-short-span"),
        pytest.param([Waiting(0, 0), Waiting(0, 5)], [], id="no-span"),
    ],
)
def test_the_rule(times, named):
    assert [(each.ranks, round(each.seconds)) for each in find(default=times)] == named


def test_a_rank_that_passes_a_delay_on_is_not_named():
    found = find(tp0={0: 0, 1: 30}, tp1={2: 1, 3: 1}, dp0={0: 0, 2: 29}, dp1={1: 0, 3: 29})
    assert [(each.ranks, each.group) for each in found] == [([0], "tp")]


def test_a_stage_of_a_pipeline_is_compared_only_with_its_like():
    def found(times, peers):
        ranks = [
            RankWaiting(rank, (GroupWaiting("0", "all", 4, Waiting(100, time), None, peers(rank)),))
            for rank, time in enumerate(times)
        ]
        return [each.ranks for each in stragglers.find(ranks)]

    assert found([30, 30, 0, 0], lambda rank: ()) == [[2, 3]]
    assert found([30, 30, 0, 0], lambda rank: (rank ^ 2,)) == []
    assert found([50, 50, 20, 0], lambda rank: (rank ^ 2,)) == [[3]]


def test_the_line_is_where_the_others_wait_longer_than_the_straggler():
    def at(common, own):
        sites = WaitingSite("a.py:1", "barrier", common), WaitingSite("b.py:2", "broadcast", own)
        return Waiting(100, common + own, sites)

    assert stragglers.lines(find(default=[at(25, 20), at(25, 20), at(20, 0)])) == [
        'straggler: group "default" waited 25 s of 100 s (25%) for rank 2, '
        "most in broadcast at b.py:2"
    ]


def test_many_stragglers_take_three_lines():
    host = {f"dp{n}": {n: 0, 8 + n: 30, 16 + n: 30} for n in range(8)}
    others = {name: {30 + n: 0, 40 + n: 20 - n} for n, name in enumerate("abc")}
    lines = stragglers.lines(find(**host, **others))
    assert [line.partition(" for ")[2] for line in lines] == ["ranks 0-7", "rank 30", ""]
    assert lines[2] == "straggler: also ranks 31-32"


def test_a_trace_from_early_in_the_job_accuses_nobody(tmp_path):
    folder = save_stall(tmp_path / "out", ranks=2, late=1)
    assert "straggler" in explain(folder)
    amend(folder, 0, {"waiting": waiting(400, 1000)}, reason="signal")
    assert "straggler" not in explain(folder)


def test_a_real_straggler_is_named_by_status_run_and_explain(tmp_path):
    script = tmp_path / "train.py"
    source = """
        done = torch.zeros(1)
        while not done:
            dist.barrier()
            time.sleep(0.2 * rank)
            done += os.path.exists("enough")
            dist.all_reduce(done)  # waits
    """
    script.write_text(START + textwrap.dedent(source))
    (tmp_path / "forker.py").write_text(FORKER)
    place = line_of(script, "waits")
    (tmp_path / "rules").write_text("# Ours\nmismatch:train.py\n")
    command = ["run", "--report-dir=out", "--require-checked", "--", sys.executable, "forker.py"]
    with started(*command, cwd=tmp_path, env={"CHECKED_NCCL_SUPPRESSIONS": "rules"}) as process:
        found = status_when(
            lambda found: any(each["seconds"] > 1.5 for each in found["stragglers"]),
            process.pid,
            tmp_path,
        )
        (tmp_path / "enough").touch()
        output = process.communicate(timeout=LIMIT_S)[0]
    assert process.returncode == 0, output
    assert_shows(output, r"suppressed by mismatch:train.py \(line 2\): \d+ calls, summed")
    assert [(each["ranks"], each["place"]) for each in found["stragglers"]] == [([1], place)]
    for text in (found["text"], output, explain(tmp_path / "out", "--html=page.html")):
        assert_shows(
            text, f'straggler: group "default" .* for rank 1, most in all_reduce at {place}$'
        )
    assert "rank 1, straggler" in (tmp_path / "page.html").read_text()


def test_real_ranks_that_take_turns_or_are_in_step_have_no_straggler(launch):
    source = """
        rank, world = start()
        for step in range(6):
            time.sleep(0.4 * (step % world == rank or "IN_STEP" in os.environ))
            dist.all_reduce(torch.ones(1))
        finish()
    """
    turns = launch(source, 3, CHECKED_NCCL_TRACE="1")
    in_step = launch(source, 3, CHECKED_NCCL_TRACE="1", IN_STEP="1")
    for job in (turns, in_step):
        assert "straggler" not in explain(job.wait().assert_clean().folder / "reports")
    waited = [
        trace["groups"][0]["waiting"]["total_s"] for trace in traces(turns.folder / "reports")
    ]
    assert len(waited) == 3 and min(waited) > 0.5
