"""CHECKED_NCCL_SUPPRESSIONS, for code that the user cannot edit."""

import pytest

pytestmark = pytest.mark.full_only

QUICK_EXIT = True

PROGRAM = """
    def reshaped():
        dist.all_reduce(torch.ones((2, 3) if rank else (3, 2)))

    def log_metrics():
        dist.all_reduce(torch.full((1,), float("nan")))

    def gather():
        dist.all_gather([torch.ones(1)] * world, torch.ones(1))

    rank, world = start()
    for name in os.environ["STEPS"].split():
        globals()[name]()
    print([(each["line"], each["count"]) for each in checked_nccl.stats()["suppressed"]])
    finish()
"""
AS_TYPED = (
    "\ufeff# ours\r\n\r\n  MisMatch : resh*  # on purpose\r\n"
    "FINITE:log_metrics\r\nmisuse:program.py"
)


@pytest.fixture
def suppressing(run, tmp_path):
    def start(text, steps, program=PROGRAM, **env):
        (path := tmp_path / "rules.txt").write_bytes(text.encode())
        return run(program, STEPS=steps, CHECKED_NCCL_SUPPRESSIONS=str(path), **env)

    return start


def test_each_kind_is_suppressed_and_counted(suppressing):
    job = suppressing(AS_TYPED, "reshaped reshaped log_metrics gather", CHECKED_NCCL_VALUES="1")
    job.assert_clean()
    assert "[(3, 2), (4, 1)]" in job.output(1)
    assert (
        "rank 0 suppressed checks of 2 calls by line 3 (mismatch:resh*), checks of 1 call by line 4"
        " (finite:log_metrics), 1 warning by line 5 (misuse:program.py)"
    ) in job.output(0)


@pytest.mark.parametrize(
    ("step", "kind"), [("reshaped", "mismatch"), ("log_metrics", "bad_value"), ("gather", "misuse")]
)
def test_a_rule_for_another_place_or_kind_hides_nothing(suppressing, step, kind):
    rules = f"mismatch:other.py\nfinite:log\nmisuse:gram.py\ncallsite:{step}"
    job = suppressing(rules, step, CHECKED_NCCL_VALUES="1")
    job.report(kind)
    assert "suppressed" not in job.output(0)


def test_rules_fit_as_people_type_them_and_one_that_no_rank_uses_is_named(suppressing):
    program = """
    def first():
        dist.all_reduce(torch.ones(1))

    def second():
        dist.all_reduce(torch.ones(1))

    rank, world = start()
    second() if rank else first()
    finish()
    """
    rules = "\"Callsite\" : 'SECOND'\ncallsite: Program.py : 999\n"
    job = suppressing(rules, "", program, CHECKED_NCCL_CALLSITES="error").assert_clean()
    assert "no rank has used line 2 (callsite:Program.py:999)\n" in job.output(0), str(job)


def test_replicas_that_differ_can_be_suppressed(suppressing):
    program = """
        def tune():
            optimizer.step()

        rank, world = start()
        model = DDP(nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + rank)
        for step in range(3):
            model(torch.rand(2) + rank).sum().backward()
            tune()
        finish()
    """
    suppressing("", "", program).report("divergence")
    job = suppressing("divergence:tune", "", program).assert_clean()
    assert "suppressed 1 warning by line 1" in job.output(0)


def test_a_bad_line_is_an_error_with_its_number(suppressing):
    job = suppressing("misuse:a.py\r\n\r\ndeadlock:b.py\r\n", "")
    assert job.codes == [1, 1]
    assert 'rules.txt, line 3: "deadlock" is not a kind that can be suppressed' in job.output(1)
