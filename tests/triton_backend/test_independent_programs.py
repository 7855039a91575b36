"""Faults that the interpreter would hide by running programs one by one on small tensors."""

import random
from collections import defaultdict

import numpy as np
import pytest
import torch
import triton_cases as cases
from triton.runtime.interpreter import interpreter_builder as builder
from triton_cases import MINIATURE, TRITON, Problem

from graphfuse_triton.core import runtime

pytestmark = pytest.mark.skipif(not runtime.INTERPRETED, reason="inspects the interpreter")


def run(call):
    with runtime.use_tuning(MINIATURE):
        return call(TRITON, Problem(24, 70, torch.float16))


def shuffle_programs(monkeypatch):
    """Programs run in a random order that is never the interpreter's own."""
    set_dim, set_index, queue = builder.set_grid_dim, builder.set_grid_idx, []
    rng = random.Random(0)

    def start(*grid):
        set_dim(*grid)
        natural = list(np.ndindex(grid))
        queue[:] = natural
        while len(queue) > 1 and queue == natural:
            rng.shuffle(queue)

    monkeypatch.setattr(builder, "set_grid_dim", start)
    monkeypatch.setattr(builder, "set_grid_idx", lambda *_: set_index(*queue.pop(0)))


def watch_memory(monkeypatch):
    """Fails a launch that leaves its tensors, or whose programs share a written address."""
    load, store, launch = builder.create_masked_load, builder.create_masked_store, runtime.launch
    touched, written = defaultdict(set), defaultdict(set)

    def watched_load(pointers, mask, *rest):
        touched[builder.grid_idx].update(pointers.data[mask.data].tolist())
        return load(pointers, mask, *rest)

    def watched_store(pointers, value, mask, *rest):
        for addresses in (touched, written):
            addresses[builder.grid_idx].update(pointers.data[mask.data].tolist())
        return store(pointers, value, mask, *rest)

    def watched_launch(kernel, grid, device, **arguments):
        touched.clear()
        written.clear()
        launch(kernel, grid, device, **arguments)
        assert written
        valid = set()
        for tensor in filter(torch.is_tensor, arguments.values()):
            start = tensor.data_ptr()
            valid.update(range(start, start + tensor.nbytes, tensor.element_size()))
        for program, addresses in touched.items():
            assert addresses <= valid, f"{kernel.fn.__name__} leaves its tensors"
            others = (theirs for other, theirs in written.items() if other != program)
            assert all(map(addresses.isdisjoint, others)), f"{kernel.fn.__name__} has a race"

    monkeypatch.setattr(builder, "create_masked_load", watched_load)
    monkeypatch.setattr(builder, "create_masked_store", watched_store)
    monkeypatch.setattr(runtime, "launch", watched_launch)


@pytest.mark.parametrize("call", cases.CALLS)
def test_programs_stay_in_bounds_share_nothing_and_run_in_any_order(call, monkeypatch):
    in_order = run(call)
    shuffle_programs(monkeypatch)
    watch_memory(monkeypatch)
    for shuffled, expected in zip(run(call), in_order, strict=True):
        assert torch.equal(shuffled, expected)


def test_offsets_beyond_32_bits(monkeypatch):
    # Only the last rows are touched, so the 4 GB are reserved but never backed by memory.
    num_nodes, width = 2**21 + 4, 1024
    x = torch.empty(num_nodes, width, dtype=torch.float16)
    x[-4:] = torch.arange(1.0, 5.0)[:, None]
    edges = torch.tensor([[num_nodes - 1], [num_nodes - 2]], dtype=torch.int32)
    assert TRITON.propagate.edge_dots(edges, x, x).item() == 4 * 3 * width

    with runtime.use_tuning(cases.CARD), cases.recorded_launches(run=False) as launches:
        TRITON.norm.affine(x, torch.full((3, num_nodes), 2.0), x)
    ((kernel, grid, arguments),) = launches
    monkeypatch.setattr(builder, "set_grid_idx", lambda *_: None)
    monkeypatch.setattr(builder, "grid_idx", (grid[0] - 1, 0, 0))
    runtime.launch(kernel, (1, 1), x.device, **arguments)
    assert x[-4:, -1].tolist() == [0, 2, 4, 6]
