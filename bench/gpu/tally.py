"""Counting what a call asks of a GPU, on CPU tensors and without running a kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

import graphfuse as gf
from graphfuse import _backends, _checks
from graphfuse_triton.core import runtime
from graphfuse_triton.core.config import CUDA

# Views and allocations, which give the device no work.
_FREE = (
    *("alias", "as_strided", "detach", "expand", "flatten", "select", "slice", "unbind", "view"),
    *("empty", "empty_like", "new_empty", "resolve_conj", "resolve_neg", "unsqueeze"),
)
_READ_BACK = ("item", "is_nonzero", "equal", "nonzero", "bincount", "masked_select")


class Launch(NamedTuple):
    grid: tuple[int, int]
    arguments: dict[str, Any]


class Tally(NamedTuple):
    launches: list[Launch]
    ops: list[str]  # of torch, outermost only
    sorts: int
    waits: int


def tally(run: Callable[[], object]) -> Tally:
    """With a card's tuning. Checks that a GPU makes on the device are counted as it makes them."""
    launches, lists, to_list = [], [], torch.Tensor.tolist

    def launch(kernel: Any, grid: tuple[int, int], device: Any, **arguments: Any) -> None:
        launches.append(Launch(grid, arguments))

    def require(holds: torch.Tensor, message: str, *, wait: bool = False) -> None:
        verdict = holds.all()
        if wait:
            bool(verdict)

    with (
        patch.object(runtime, "launch", launch),
        patch.object(_backends, "why_not", lambda *_: None),
        patch.object(_checks, "require", require),
        patch.object(torch.Tensor, "tolist", lambda x: lists.append(x) or to_list(x)),
        runtime.use_tuning(CUDA),
        gf.use_backend("triton"),
        profile(activities=[ProfilerActivity.CPU]) as profiled,
    ):
        run()
    names = [event.name.removeprefix("aten::") for event in profiled.events() if _is_work(event)]
    waits = [name for name in names if name in _READ_BACK]
    ops = [name for name in names if name not in ("item", "is_nonzero")]
    return Tally(launches, ops, sum("sort" in name[-4:] for name in ops), len(waits) + len(lists))


def _is_work(event: Any) -> bool:
    if not event.name.startswith("aten::") or event.name.removeprefix("aten::") in _FREE:
        return False
    is_no_op = event.name in ("aten::to", "aten::contiguous") and not event.cpu_children
    return not is_no_op and not (event.cpu_parent and event.cpu_parent.name.startswith("aten::"))
