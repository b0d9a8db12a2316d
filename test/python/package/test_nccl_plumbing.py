"""How torch is made to treat the checker as NCCL, over a stand-in that needs no GPU."""

import pytest
import torch
import torch.distributed as dist

STAND_IN = """
    from unittest import mock

    made = []

    class StandIn(dist.BackendBase):
        supports_splitting = True

        def __init__(self, common, options):
            super().__init__(common.group_rank, common.group_size)
            self.timeout, self.given, self.parent = common.timeout, options, common.split_from
            self.log = []
            made.append(self)

        def getBackendName(self):
            return "nccl_stand_in"

        def eager_connect_single_device(self, device):
            self.log.append(("connect", device))

        def perform_nocolor_split(self, device):
            self.log.append(("sit out", device))

        def _comm_ptr(self):
            return 1234

    dist.Backend.register_backend("nccl_stand_in", StandIn, extended_api=True, devices=["cuda"])
    checked_nccl.register("both", cpu="gloo", cuda="nccl_stand_in")
    mock.patch("torch.cuda.is_available", lambda: True).start()
    mock.patch("torch.accelerator.current_accelerator", lambda **_: torch.device("cuda")).start()
    mock.patch("torch.accelerator.device_count", lambda: 2).start()
    gpu = torch.device("cuda", int(os.environ["RANK"]))
"""

needs_stand_in = pytest.mark.skipif(
    not hasattr(dist, "BackendBase") or not dist.is_nccl_available(),
    reason="it needs a build with NCCL, and backends written in Python",
)


@needs_stand_in
def test_device_id_options_splitting_and_timeouts_reach_the_inner_backend(run):
    run(
        STAND_IN
        + """
    options = object()
    dist.init_process_group("both", device_id=gpu, pg_options=options)
    (world,) = made
    assert dist.group.WORLD.bound_device_id == gpu
    assert (world.given, world.timeout) == (options, timedelta(minutes=10))
    assert world.log == [("connect", gpu)]
    assert dist.group.WORLD._get_backend(gpu)._comm_ptr() == 1234

    group = dist.new_group([1], timeout=timedelta(minutes=30))
    if gpu.index == 1:
        assert made[1].parent is world and made[1].timeout == timedelta(minutes=30)
        assert group._get_backend(gpu).inner is made[1]
    else:
        assert world.log[1:] == [("sit out", gpu)]
    # Unlike NCCL, the stand-in lets rank 0 go on at once, and Gloo needs that rank's store.
    dist.all_reduce(torch.zeros(1))
    finish()
    """
    ).assert_clean()


@pytest.mark.skipif(not torch.version.cuda, reason="it needs a CUDA build of torch")
def test_the_cuda_functions_are_found_in_this_torch(run):
    run("start(); assert checked_nccl._C.cuda_functions_found()", 1).assert_clean()
