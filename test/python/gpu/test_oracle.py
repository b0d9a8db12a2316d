"""Whatever plain NCCL gets right passes unchanged, and whatever it gets wrong is stopped."""

import json

import pytest
from jobs import HERE

from gpu import oracle
from gpu.programs.common import NEW_BACKEND

hardware = pytest.mark.hardware


def outcomes(on_gpu, part, share="0/1"):
    """For each call, what became of it on plain NCCL and under the checker."""
    job = on_gpu(
        "named",
        HERE / "gpu/oracle.py",
        PART=part,
        SHARE=share,
        CHECKED_NCCL_EXIT_S="0",
        TORCH_FR_DUMP_ON_TIMEOUT="0",
    )
    assert job.wait(limit_s=400).codes == [0, 0], str(job)
    return {
        name: tuple(pair)
        for name, pair in json.loads((job.folder / "seen0.json").read_text()).items()
    }


@pytest.mark.parametrize("policy", [pytest.param("gate", marks=hardware), "watch"])
def test_random_collectives_give_the_bits_of_plain_nccl(on_gpu, policy):
    on_gpu("named", HERE / "random_calls.py", 3, CHECKED_NCCL_LAUNCH=policy).wait().assert_clean()


@pytest.mark.parametrize("share", [pytest.param(0, marks=hardware), 1, 2])
def test_layouts_and_forms_are_stopped_exactly_where_nccl_gets_them_wrong(on_gpu, share):
    seen = outcomes(on_gpu, "views", f"{share}/3")
    assert list(seen) == list(oracle.VIEWS)[share::3]
    fair = {("right", "right"), ("wrong", "stopped"), ("refused", "refused"), ("hung", "stopped")}
    assert {name: pair for name, pair in seen.items() if pair not in fair} == {}
    assert set(seen.values()) >= fair - {("hung", "stopped")}


# Each rank's elements go where the call says.
HARMLESS = {
    "all_reduce-int-avg",
    "coalesced-dtypes",
    "all_gather-uneven",
    "all_gather-reshaped",
    "all_gather-scalar",
    "into_tensor-stack",
    "into_tensor-flat",
    "into_tensor-columns",
    "into_tensor-scalar",
    "into_tensor-empty",
    "batched-stack",
    "batched-flat",
    "reduce_scatter-uneven",
    "scatter_tensor-stack",
    "scatter_tensor-flat",
    "scatter_tensor-flat-output",
    "all_to_all-uneven",
    "single-rows",
    "single-flat",
    "single-one-split",
    "single-empty",
}


@hardware
def test_arguments_that_nccl_takes_are_counted_and_stopped_unless_harmless(on_gpu):
    seen = outcomes(on_gpu, "arguments")
    assert list(seen) == list(oracle.ARGUMENTS)

    def right(name, plain):
        return "refused" if plain == "refused" else "accepted" if name in HARMLESS else "stopped"

    assert {name: pair for name, pair in seen.items() if pair[1] != right(name, pair[0])} == {}
    # The old backend checks far less.
    assert NEW_BACKEND or seen["all_gather-short-list"] == ("accepted", "stopped")
