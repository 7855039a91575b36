"""A small raw edge_index is not laid out. The other test files switch that off."""

import pytest
import torch
from pyg_cases import AGGREGATING, D, N, check_calls, check_same, edges, pair

import graphfuse.pyg as fused
from support import random_edges


@pytest.mark.parametrize("name", AGGREGATING)
@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_results_are_pygs_and_need_no_layout(name, aggr, iterations):
    layers, index = pair(name, aggr=aggr), edges()
    x = torch.randn(2, N, D, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(index.shape[1], dtype=torch.float64, requires_grad=True)
    check_same(*layers, x, index, weight)
    check_same(*layers, x[0], index[:, :0])
    block = index[:, index[1] < 6]
    check_calls(*layers, lambda layer: layer((x[0], x[1, :7]), block), [x])
    assert not iterations


def test_many_edges_and_16_bits_go_to_the_kernels(iterations):
    layer, x = fused.SAGEConv(D, D), torch.ones(N, D)
    layer(x, random_edges(N, 5000))
    layer.bfloat16()(x.bfloat16(), edges())
    assert len(iterations) == 2


def test_bad_input_is_explained():
    layer, x, index = fused.GraphConv(D, D), torch.ones(N, D), edges()
    for arguments, message in [
        ((index - 1,), "id -1"),
        ((torch.tensor([[0], [N]]),), f"id {N}"),
        ((index.T,), r"shape \[2, E\]"),
        ((index[:, None],), r"shape \[2, E\]"),
        ((index.float(),), "int32 or int64"),
        ((index, torch.ones(3)), "one value for each edge"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(x, *arguments)
    with pytest.raises(ValueError, match="target id 5"):
        layer((x, x[:0]), torch.tensor([[0], [5]]))
