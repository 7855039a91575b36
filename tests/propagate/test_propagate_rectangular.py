"""One step of each back end on a T x S matrix and on its transpose, against a dense product."""

import pytest
import torch

from graphfuse._graph import snapshots
from graphfuse._graph.structure import graph_kernels
from graphfuse._ops.propagate.spec import Operator, Step, propagate_kernels
from support import assert_close

SIZES = [(300, 20, 2400), (20, 300, 2400), (1, 9, 5), (9, 1, 5), (5, 8, 0)]


def check(backend, device, num_sources, num_targets, num_edges, weighted):
    edges = torch.stack([torch.randint(n, (num_edges,)) for n in (num_sources, num_targets)])
    edges[0, : num_edges // 3] = edges[1, num_edges // 2 :] = 0  # a hub in each direction
    weight = torch.rand(num_edges, device=device) if weighted else None
    structure = snapshots.take_structure(edges.to(device), (num_sources, num_targets))
    adjacency, _ = snapshots.take_weight(structure, weight)
    dense = torch.zeros(num_targets, num_sources, dtype=torch.float64)
    values = weight.double().cpu() if weighted else dense.new_ones(num_edges)
    dense = dense.index_put_(tuple(edges.flip(0)), values, accumulate=True).to(device)
    assert_close(graph_kernels[backend].degrees(adjacency), dense.sum(1), torch.float32)

    row, column = (1 + torch.rand(n, device=device) for n in dense.shape)
    operator, matrix = (
        Operator(adjacency, False, 0.5, row, column),
        0.5 * row[:, None] * dense * column,
    )
    for applied, expected in ((operator, matrix), (operator.transpose(), matrix.T)):
        h, z = (torch.rand(n, 21, device=device) for n in expected.shape)
        affine, out = torch.rand(3, len(z), device=device), torch.full_like(h, torch.nan)
        work = Step(z, out, affine, h=h, h_gain=2.0, eps=1e-5)
        moments, _ = propagate_kernels[backend].step(applied, work)
        center, scale, offset = affine.double()[..., None]
        assert_close(out, expected @ ((z - center) * scale + offset) + 2 * h)
        assert_close(moments[0], out.double().mean(1))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_a_step_and_its_transpose(backend, device, size, weighted):
    check(backend, device, *size, weighted)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_in_blocks_of_sources(force_plan, size):
    force_plan(block_rows=8)
    check("cpp", "cpu", *size, weighted=True)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("size", SIZES[:2], ids=str)
def test_in_windows_of_rows(backend, device, size):
    from graphfuse_triton.core import runtime

    with runtime.use_tuning(runtime.tuning_on(device)._replace(small_edges=1, window=16)):
        check(backend, device, *size, weighted=True)
