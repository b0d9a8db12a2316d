"""`on_finding`, and the logger."""

import pytest

import checked_nccl

pytestmark = pytest.mark.full_only

MISMATCH = """
        rank, world = start()
        dist.all_reduce(torch.ones(1 + rank))
"""
TROUBLE = """
        rank, world = start()
        dist.all_gather([torch.ones(1)] * world, torch.ones(1))
        while rank == 1 and not list(Path("reports").glob("notice-*")):
            time.sleep(0.05)
        dist.barrier()
        dist.all_reduce(torch.ones(1 + rank))
"""
HEADLINES = ("misuse warning at", "notice: stall at", "mismatch at")


def test_each_callback_gets_each_report_once_and_before_the_error(run):
    job = run("""
        seen = []

        @checked_nccl.on_finding
        def note(report):
            time.sleep(0.2)
            seen.append((report, any(name[0] == "r" for name in os.listdir("reports"))))

        checked_nccl.on_finding(lambda report: seen.append("second"))
        rank, world = start()
        for attempt in range(2):
            with pytest.raises(checked_nccl.CollectiveError) as caught:
                dist.all_reduce(torch.ones(1 + rank))
            assert seen == [(caught.value.report, True), "second"]
    """)
    assert job.codes == [0, 0], str(job)


def test_a_callback_that_raises_hangs_or_makes_a_call_hides_nothing(run):
    callbacks = """
        def spin(report):
            while True:
                time.sleep(0.001)

        checked_nccl.on_finding(lambda report: sys.exit("no webhook"))
        checked_nccl.on_finding(lambda report: dist.barrier())
        checked_nccl.on_finding(spin)
        checked_nccl.on_finding(lambda report: print("LAST", report["kind"]))
    """
    job = run(callbacks + MISMATCH)
    job.report("mismatch", told=[0, 1], besides="checker")
    assert {r["code"] for r in job.reports} == {"mismatch", "callback_raised", "callback_slow"}
    assert job.codes == [1, 1], str(job)
    for output in job.outputs:
        assert "SystemExit: no webhook" in output
        assert output.count("has not returned after 5 s") == output.count("LAST mismatch") == 1


def test_a_callback_must_be_callable():
    with pytest.raises(TypeError, match="takes a function, not str"):
        checked_nccl.on_finding("print")


@pytest.mark.parametrize(
    ("setup", "on_terminal", "in_file"),
    [
        ("pass", "", False),
        ("logging.basicConfig(format='LOG %(name)s %(message)s')", "", False),
        ("own.addHandler(printer)", "LOG checked_nccl ", False),
        ("logging.getLogger().addHandler(queued(printer))", "", False),
        ("own.addHandler(logging.StreamHandler(open('/dev/full', 'w')))", "", False),
        ("own.addHandler(printer); printer.addFilter(slowly)", "LOG checked_nccl ", False),
        ("logging.basicConfig(level='CRITICAL')", "", False),
        ("logging.basicConfig(filename='own.log', format='%(levelname)s %(message)s')", "", True),
    ],
    ids=["none", "root", "own", "queue", "failing", "slow", "quiet", "file"],
)
def test_nothing_is_printed_twice_or_lost(run, setup, on_terminal, in_file):
    lead = f"""
        import logging, logging.handlers, queue
        from pathlib import Path
        own, printer = logging.getLogger("checked_nccl"), logging.StreamHandler()
        printer.setFormatter(logging.Formatter("LOG %(name)s %(message)s"))
        slowly = lambda record: not time.sleep(2.2)

        def queued(handler):
            logging.handlers.QueueListener(records := queue.Queue(), handler).start()
            return logging.handlers.QueueHandler(records)

        if os.environ["RANK"] == "0":
            {setup}
    """
    job = run(lead + TROUBLE, CHECKED_NCCL_STALL_S="0.2", QUICK_EXIT="1")
    output = job.output(0)
    assert [output.count(headline) for headline in HEADLINES] == [1, 1, 1], str(job)
    for headline in HEADLINES[:2]:
        assert f"\n{on_terminal}checked_nccl: {headline}" in output
    if in_file:
        logged = (job.folder / "own.log").read_text()
        for level, headline in zip(("WARNING", "WARNING", "ERROR"), HEADLINES, strict=True):
            assert logged.count(f"{level} checked_nccl: {headline}") == 1, logged


def test_a_notice_is_printed_while_another_thread_holds_the_gil(launch):
    job = launch(
        """
        import ctypes, logging
        logging.basicConfig()
        rank, world = start()
        if rank == 0:
            work = dist.all_reduce(torch.ones(1), async_op=True)
        ctypes.PyDLL(None).sleep(600)
        """,
        CHECKED_NCCL_STALL_S="0.2",
    )
    job.until_printed("\nchecked_nccl: notice: stall at call 1")
