"""Counting what a call asks of a GPU, on CPU tensors and without running a kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

import graphfuse as gf
from graphfuse._core import backends
from graphfuse_triton.core import runtime
from graphfuse_triton.core.config import CUDA

from . import stand_in

# Views and allocations, which give the device no work.
_FREE = (
    *("alias", "as_strided", "detach", "expand", "flatten", "select", "slice", "unbind", "view"),
    *("empty", "empty_like", "new_empty", "resolve_conj", "resolve_neg", "unsqueeze"),
)
_READ_BACK = ("item", "is_nonzero", "equal", "nonzero", "bincount", "masked_select")


class Launch(NamedTuple):
    grid: tuple[int, int]
    arguments: dict[str, Any]


@dataclass
class Tally:
    launches: list[Launch] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)  # of torch, outermost only
    sorts: int = 0
    waits: int = 0


@contextmanager
def counting() -> Iterator[Tally]:
    """Torch's ops inside the block, and its reads of values. They are filled in when it ends."""
    counted, to_list = Tally(), torch.Tensor.tolist

    def read(x: torch.Tensor) -> object:
        counted.waits += 1
        return to_list(x)

    with (
        patch.object(torch.Tensor, "tolist", read),
        profile(activities=[ProfilerActivity.CPU]) as profiled,
    ):
        yield counted
    names = [event.name.removeprefix("aten::") for event in profiled.events() if _is_work(event)]
    counted.ops = [name for name in names if name not in ("item", "is_nonzero")]
    counted.sorts = sum(name.endswith("sort") for name in names)
    counted.waits += sum(name in _READ_BACK for name in names)


def tally(run: Callable[[], object], backend: str = "triton") -> Tally:
    """On the stand-in for a card, with a card's tuning."""

    def launch(kernel: Any, grid: tuple[int, int], device: Any, **arguments: Any) -> None:
        counted.launches.append(Launch(grid, arguments))

    with (
        stand_in.active(),
        patch.object(runtime, "launch", launch),
        patch.object(backends, "why_not", lambda *_: None),
        runtime.use_tuning(CUDA),
        gf.use_backend(backend),
        counting() as counted,
    ):
        run()
    return counted


def _is_work(event: Any) -> bool:
    if not event.name.startswith("aten::") or event.name.removeprefix("aten::") in _FREE:
        return False
    is_no_op = event.name in ("aten::to", "aten::contiguous") and not event.cpu_children
    return not is_no_op and not (event.cpu_parent and event.cpu_parent.name.startswith("aten::"))
