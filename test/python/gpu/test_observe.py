"""CHECKED_NCCL=observe with CUDA tensors."""

import pytest
from jobs import CASES
from test_cases import read_case

OBSERVE = {"CHECKED_NCCL": "observe", "QUICK_EXIT": "1"}


def test_a_mismatch_is_reported_and_no_process_is_ended(on_gpu):
    job = on_gpu(
        "builtin",
        """
        rank, world = start()
        dist.all_reduce(torch.ones(2))
        dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)  # blame
        print("LAUNCHED")
        while not os.path.exists("seen"):
            time.sleep(0.05)
        time.sleep(1)
        os._exit(0)
        """,
        **OBSERVE,
        CHECKED_NCCL_EXIT_S="0.1",
    )
    job.until(lambda: job.reports and all("LAUNCHED" in output for output in job.outputs))
    (job.folder / "seen").touch()
    job.wait().report("mismatch", mentions=["has stopped nothing"])
    assert job.codes == [0, 0], str(job)


@pytest.mark.parametrize(
    "name", ["async_collectives", "ddp_comm_hooks", "overlapping_subgroups", "pipeline_schedules"]
)
def test_a_correct_program_gets_no_report(on_gpu, name):
    path = CASES / f"healthy/{name}.py"
    on_gpu("named", path, read_case(path)["ranks"], hosts=2, **OBSERVE).wait().assert_clean()
