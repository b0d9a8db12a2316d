"""Tells the checker which CUDA graph is being captured, and when it is replayed."""

import functools
from typing import Any

from checked_nccl import _C
from checked_nccl._torch.base.patches import Original


def capture_begin(original: Original, graph: Any, *args: Any, **kwargs: Any) -> None:
    original(graph, *args, **kwargs)
    graph._checked_nccl_calls = _C.GraphRecording()


def replay(original: Original, graph: Any, *args: Any, **kwargs: Any) -> None:
    launch = functools.partial(original, graph, *args, **kwargs)
    if recording := getattr(graph, "_checked_nccl_calls", None):
        recording.replay(launch)
    else:
        launch()


def reset(original: Original, graph: Any) -> None:
    graph._checked_nccl_calls = None
    original(graph)
