"""`checked-nccl explain` in the terminal, and its export for Perfetto."""

import json
import os
import re

import pytest

from tools.command import (
    HOSTILE,
    call,
    checked,
    internal_error,
    on_terminal,
    report,
    save_job,
    save_large_job,
)

pytestmark = pytest.mark.full_only
QUICK_EXIT = True

STRAYS = """
    def loss():
        dist.all_reduce(torch.ones(1))
    def accuracy():
        dist.all_reduce(torch.ones(1))
    def counts():
        dist.all_reduce(torch.ones(2))
    rank, world = start()
    for step in range(80):
        loss()
    for log in (loss, accuracy, counts)[rank == 2 :]:
        log()
"""


def explain(folder, *options, **env):
    done = checked("explain", folder.name, *options, cwd=folder.parent, **env)
    assert done.returncode == 0, done.stdout
    assert "Traceback" not in done.stdout
    return done.stdout


def assert_shows(output, *patterns):
    for pattern in patterns:
        assert re.search(pattern, output, re.MULTILINE), f"{pattern}\n{output}"


def test_a_real_job_side_by_side_and_in_perfetto(run, tmp_path):
    job = run(STRAYS, 3)
    found = job.report("mismatch", [2])
    output = explain(job.folder / "reports", "--perfetto", tmp_path / "out.json")
    assert found["text"] in output
    assert "warning" not in output
    assert_shows(
        output,
        r"^ +ranks 0-1 +rank 2$",
        r"^  call 80 .*\n.* in loss .* in loss$",
        r"^> call 81 .*\n.* in loss .* in accuracy\n +\^ first divergence: different lines",
        r"^! call 82 +all_reduce\(float32\[1\].* all_reduce\(float32\[2\].*\n.*\n.*calls differ",
    )
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    names = [e["args"]["name"] for e in events if e["name"] == "process_name"]
    assert [name.partition(" (")[0] for name in names] == ["rank 0", "rank 1", "rank 2"]
    refused = [event for event in events if event["name"] == "all_reduce (refused)"]
    assert [event["args"]["seq"] for event in refused] == [82] * 3

    next((job.folder / "reports").glob("trace-*-rank2.json")).unlink()
    assert_shows(explain(job.folder / "reports"), r"^> call 81 .*\n.* in loss .* in accuracy")

    for trace in (job.folder / "reports").glob("trace*"):
        trace.unlink()
    assert_shows(
        explain(job.folder / "reports"), "from report-.* alone", "^> call 81", "^! call 82"
    )
    assert checked("explain", "reports", "--perfetto=p", cwd=job.folder).returncode == 2


def test_a_real_rank_that_was_killed(run):
    job = run(
        """
        rank, world = start()
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(torch.ones(1))
        """,
        3,
    )
    assert_shows(
        explain(job.folder / "reports"),
        r"no trace of rank 1, such as trace-\w+-rank1.json",
        r"^ +ranks 0,2 +rank 1$",
        r"^> call 2 +all_reduce.* \(no trace\)$",
    )


def test_calls_that_ran_as_predicted_are_no_divergence_though_their_votes_were_lost(run):
    source = """
        rank, world = start()
        for step in range(20):
            dist.all_reduce(torch.ones(1))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(torch.ones(1))
    """
    job = run(source, hosts=2, CHECKED_NCCL_LAUNCH="predict")
    output = explain(job.folder / "reports")
    assert_shows(output, r"^  call 20 ", r"^> call 21 +all_reduce.* \(no trace\)$")


def test_real_messages_that_wait_for_each_other(run):
    job = run("""
        rank, world = start()
        dist.recv(torch.ones(1), 1 - rank)
    """)
    assert_shows(explain(job.folder / "reports"), "^sends and recvs of", r"^> last +recv.* recv")


def test_the_group_of_a_real_report_comes_first_and_shows_each_ranks_splits(run):
    job = run(
        """
        rank, world = start()
        pair = dist.new_group([1, 2], group_desc="pair")
        if rank:
            dist.all_to_all_single(torch.ones(2), torch.ones(1 + rank), [1, 1], [rank, 1], pair)
        dist.barrier()
        """,
        3,
    )
    first = re.split("^group ", explain(job.folder / "reports"), flags=re.MULTILINE)[1]
    assert_shows(first, r'\A"pair"', r"^> call 1 .*float32\[2\].*float32\[3\]")


def test_a_real_job_with_no_finding_has_no_divergence(run):
    source = """
        rank, world = start()
        dist.barrier() if rank else dist.barrier(
        )
        dist.all_to_all_single(torch.ones(2 + 2 * rank), torch.ones(3), [1 + rank] * 2, [1, 2])
        finish()
    """
    output = explain(run(source, CHECKED_NCCL_TRACE="1").assert_clean().folder / "reports")
    assert_shows(output, "no reports, only traces", "^  call 2 +all_to_all")
    assert "divergence" not in output


def test_a_thousand_ranks_fold_into_two_tracks(tmp_path):
    output = explain(save_large_job(tmp_path / "out"))
    assert_shows(output, r"^ +ranks 0-699,701-1023 +rank 700$", "^> call 199", "^! call 200")
    assert len(output.splitlines()) < 30


def test_tracks_that_do_not_fit_are_named(tmp_path):
    calls = [[call(1, text=f"all_reduce([{rank}])", vote="refused")] for rank in range(40)]
    folder = save_job(tmp_path / "out", calls, report(suspects=[30]))
    output = explain(folder, COLUMNS="80")
    assert_shows(output, r"^ +rank 0 +rank 30$", r"not shown: ranks 5-29,31-39 \(--all\)")
    assert max(map(len, output.splitlines())) <= 80
    assert explain(folder, "--all").count("all_reduce") == 40


def test_ranks_that_met_again_have_not_diverged(tmp_path):
    def calls(rank):
        yield call(1, 1 + rank, vote="apart")
        yield call(2)
        yield from (call(seq, 1 + rank, vote="apart") for seq in range(3, 30))
        yield from [call(30, vote="open")][:rank]

    finding = report(kind="skipped", seq=30, suspects=[0])
    output = explain(save_job(tmp_path / "out", [list(calls(0)), list(calls(1))], finding))
    assert_shows(output, "^  call 2 ", "^> call 3 ", r"^! call 30 +\(no call\)")
    assert output.count("first divergence") == 1


def test_jobs_in_one_folder_are_kept_apart(tmp_path):
    save_job(tmp_path / "out", [[call(1)]] * 2, job="b2")
    folder = save_job(tmp_path / "out", [[call(1, vote="open")], []], report(), job="a1")
    assert_shows(explain(folder), r"of job a1\n(.*\n)+> call 1(.*\n)+.* of job b2\n(.*\n)+  call 1")


@pytest.mark.parametrize("traced", [True, False])
def test_an_internal_error_is_shown_and_blames_no_rank(tmp_path, traced):
    calls = [[call(1), call(None, text="send(float32[4], cpu)", vote="open")], [call(1)]]
    folder = save_job(tmp_path / "out", calls if traced else [], internal_error())
    output = explain(folder, "--html=page.html")
    assert "the headline" in output
    assert ("send(float32[4]" in output) == traced
    assert 'class="suspect"' not in (tmp_path / "page.html").read_text()


def changed(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "a rank saves none if it is killed"),
        (lambda path: os.truncate(path, 100), "is cut short"),
        (lambda path: os.truncate(path, 1 << 30), "is larger than the limit"),
        (lambda path: path.write_bytes(b"\x89PNG\xff"), "is not JSON"),
        (lambda path: path.write_text("[" * 100_000), "is not JSON"),
        (lambda path: path.write_text('{"format": 1}'), "is not a report or a trace"),
        (lambda path: path.write_text("[]"), "is not a report or a trace"),
        (lambda path: path.unlink() or os.mkfifo(path), "is not a regular file"),
        (lambda path: path.unlink() or path.symlink_to("absent"), "cannot be read"),
        (changed(format=2), "has format 2, and this version reads 1"),
        (changed(rank="2"), '"rank" should be a whole number'),
        (changed(groups=[{}]), '"id" is missing'),
        (changed(world_size=10**12), "claims to be from rank 2 of"),
        (changed(sites=[]), 'which is not in "sites"'),
        (changed(groups=[None]), "should be an object"),
    ],
)
def test_a_bad_file_is_named_and_the_rest_is_shown(tmp_path, damage, message):
    folder = save_job(tmp_path / "out", [[call(1), call(2, vote="open")]] * 3, report(seq=2))
    changed(a_later_key=1)(folder / "trace-a1-rank0.json")
    damage(folder / "trace-a1-rank2.json")
    output = explain(folder, "--html=page.html", "--perfetto=out.json")
    assert_shows(output, f"trace-a1-rank2.json.*{message}", "the headline", r"ranks 0-1 +rank 2")
    assert "trace-a1-rank2.json" in (tmp_path / "page.html").read_text()


def test_nothing_to_read_or_nowhere_to_write(tmp_path):
    folder = save_job(tmp_path / "out", [[call(1)]], report())
    (folder / "report-a1.json").unlink()
    assert "report-a1.json, which was not read" in explain(folder)
    for arguments, message in [
        (["absent"], "absent cannot be read: No such file"),
        (["."], "no reports or traces in ."),
        (["out", "--html=out"], "cannot write out: Is a directory"),
    ]:
        done = checked("explain", *arguments, cwd=tmp_path)
        assert (done.returncode, message in done.stdout) == (2, True), done.stdout


def test_users_text_stays_text_and_colour_needs_a_terminal(tmp_path):
    calls = [[call(1, text=HOSTILE + "\udc80", vote="refused", purpose=HOSTILE)], []]
    folder = save_job(tmp_path / "out", calls, report(text=HOSTILE), name=HOSTILE, file="\x1b[2J")
    (folder / "\x1b[2J.json").touch()
    output = explain(folder, "--html=page.html", PYTHONIOENCODING="ascii")
    assert not set(output) & set("\x1b\x00\u202e")
    assert output.count(r"\x1b[2J") == 6
    coloured = on_terminal("explain", "out", cwd=tmp_path)
    assert "\x1b[1;31m^ first divergence" in coloured
    assert "\x1b[2J" not in coloured


def test_overlapping_calls_get_tracks_of_their_own_in_perfetto(tmp_path):
    long = call(1, ended_ns=10**18 + 25 * 10**5)
    explain(save_job(tmp_path / "out", [[long, call(2), call(3)]]), "--perfetto=out.json")
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    spans = [event for event in events if event["name"] == "all_reduce"]
    assert [(span["ts"], span["dur"]) for span in spans] == [(0, 1500), (1000, 300), (2000, 300)]
    assert spans[0]["tid"] == spans[2]["tid"] != spans[1]["tid"]
    waits = [(e["ts"], e["dur"]) for e in events if e["name"].startswith("waiting")]
    assert waits == [(0, 100), (1000, 100), (2000, 100)]
