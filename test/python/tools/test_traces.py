"""Traces, stats() and the cap on timeouts."""

import json

import pytest
import torch


def traces(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("trace-*.json"))]


@pytest.mark.skipif(torch.__version__ < "2.15", reason="Gloo kept its own record before")
def test_finished_calls_read_as_completed_in_torchs_flight_recorder(run):
    source = """
        import pickle
        rank, world = start()
        time.sleep(0.3 * rank)  # So that rank 0's first call is deferred.
        work = dist.all_reduce(torch.ones(1), async_op=True)
        assert work.get_future_result().wait() == 0
        for _ in range(20):
            dist.all_reduce(torch.ones(1))
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        dist.barrier()
        time.sleep(0.2)  # A wait can return before the recorder's callback has run.
        trace = torch._C._distributed_c10d._dump_fr_trace(backend="gloo")
        assert [entry["state"] for entry in pickle.loads(trace)["entries"]] == ["completed"] * 43
        finish()
    """
    for job in (run(source, BACKEND="gloo"), run(source), run(source, builtin=True)):
        job.assert_clean()


def test_a_finding_saves_every_ranks_recent_calls(run):
    job = run(
        """
        rank, world = start()
        for step in range(100):
            dist.all_reduce(torch.ones(4))
        (dist.send if rank else dist.recv)(torch.ones(2), 1 - rank)
        try:
            dist.all_reduce(torch.ones(1 + rank))
        finally:
            os._exit(1)
        """
    )
    (report,) = job.folder.glob("reports/report-*.json")
    saved = traces(job.folder / "reports")
    assert [(trace["rank"], trace["reason"]) for trace in saved] == [(0, "finding"), (1, "finding")]
    assert saved[0]["job"] == saved[1]["job"]
    for trace in saved:
        (group,) = trace["groups"]
        *sound, message, last = group["calls"]
        assert trace["reports"] == [report.stem.removeprefix("report-")] and group["failed"]
        assert [call["seq"] for call in sound] == list(range(38, 101))
        assert all(call["made_ns"] <= call["agreed_ns"] <= call["ended_ns"] for call in sound)
        assert (message["seq"], message["peer"], message["bytes"]) == (None, 1 - trace["rank"], 8)
        assert (last["seq"], last["vote"], last["ended_ns"]) == (101, "refused", None)
        assert trace["sites"][last["site"]][0]["file"] == str(job.script)


def test_traces_are_saved_on_request_and_at_exit(run):
    job = run(
        """
        with pytest.raises(RuntimeError, match="no checked group"):
            checked_nccl.save_trace()
        rank, world = start()
        dist.barrier()
        assert checked_nccl.save_trace("asked").exists()
        with pytest.raises(RuntimeError, match="cannot write .*program.py/trace"):
            checked_nccl.save_trace(__file__)
        dist.barrier(dist.new_group(group_desc="later"))
        """,
        CHECKED_NCCL_TRACE="1",
    ).assert_clean()
    shape = lambda t: (t["reason"], [(g["name"], len(g["calls"])) for g in t["groups"]])  # noqa: E731
    assert [shape(t) for t in traces(job.folder / "asked")] == [("request", [("default", 1)])] * 2
    at_exit = ("exit", [("default", 1), ("later", 1)])
    assert [shape(t) for t in traces(job.folder / "reports")] == [at_exit] * 2


@pytest.mark.parametrize("late", [0, 3])
def test_stats_count_calls_and_show_the_straggler(run, hosts, late):
    run(
        f"""
        rank, world = start()
        for step in range(3):
            time.sleep(0.4 * (rank == {late}))
            dist.all_reduce(torch.ones(10))
        finish()
        stats = checked_nccl.stats()
        assert (stats["rank"], stats["calls"], stats["bytes"]) == (rank, 3, 120)
        assert stats["groups"][0]["ops"] == {{"all_reduce": {{"calls": 3, "bytes": 120}}}}
        if rank == {late}:
            assert stats["arrived_last"] >= 2, stats
        else:
            assert max(stats["waited_for"], key=stats["waited_for"].get) == {late}, stats
        """,
        4,
        hosts=hosts,
    ).assert_clean()


def test_the_timeout_setting_caps_every_group(run):
    run(
        """
        rank, world = start()
        group = dist.new_group(timeout=timedelta(hours=1))
        time.sleep(60 * rank)
        dist.barrier(group)  # blame
        """,
        stuck=[1],
        CHECKED_NCCL_TIMEOUT_S="3",
    ).report("timeout", [1], ["waited 3 s"])
