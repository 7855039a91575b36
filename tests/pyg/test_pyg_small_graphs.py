"""A small raw edge_index is not laid out, and gives the kernels' results all the same.

The other test files switch that off.
"""

from copy import deepcopy

import pytest
import torch
from pyg_cases import (
    AGGREGATING,
    ATTENDING,
    BASIC,
    D,
    N,
    call,
    check_calls,
    check_same,
    edges,
    pair,
)

import graphfuse as gf
import graphfuse.pyg as fused
from support import assert_close, random_edges

FEW_HOPS = {"APPNP": {"K": 2}}


def on_the_kernels(layer):
    """A copy that runs on a back end that is asked for by name."""
    twin = deepcopy(layer)

    def forward(*arguments, **keywords):
        with gf.use_backend(gf.backend_for(arguments[0])):
            return type(twin).forward(twin, *arguments, **keywords)

    twin.forward = forward
    return twin


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("weighted", [False, True])
def test_results_are_pygs_and_need_no_layout(name, flow, weighted, iterations):
    layers, index = pair(name, flow=flow, **FEW_HOPS.get(name, {})), edges()
    weight = (0.5 + torch.rand(index.shape[1], dtype=torch.float64)).requires_grad_()
    check_same(*layers, torch.randn(N, D, dtype=torch.float64), index, weight if weighted else None)
    assert not iterations


@pytest.mark.parametrize("name", AGGREGATING)
@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min"])
def test_batches_and_blocks(name, aggr, iterations):
    layers, index = pair(name, aggr=aggr), edges()
    x = torch.randn(2, N, D, dtype=torch.float64, requires_grad=True)
    check_same(*layers, x, index, torch.randn(index.shape[1], dtype=x.dtype, requires_grad=True))
    block = index[:, index[1] < 6]
    check_calls(*layers, lambda layer: layer((x[0], x[1, :7]), block), [x])
    assert not iterations


@pytest.mark.parametrize("name", BASIC)
def test_duplicate_loops_and_zero_degrees_follow_the_kernels(name, iterations):
    loops = torch.tensor([3, 3, 7, 7, 7]).expand(2, -1)
    layer, index = pair(name, **FEW_HOPS.get(name, {}))[0], torch.cat([edges(), loops], 1)
    weight = torch.rand(index.shape[1], dtype=torch.float64).masked_fill(index[1] == 7, 0)
    x = torch.randn(N, D, dtype=torch.float64)
    for given in (None, weight.requires_grad_()):
        check_same(on_the_kernels(layer), layer, x, index, given)
    assert iterations


@pytest.mark.parametrize("copies", [1, 40_000], ids=["small", "large"])
@pytest.mark.parametrize("aggr", ["max", "min"])
def test_a_maximum_tied_at_zero_shares_its_gradient(aggr, copies, iterations):
    """PyG's own scatter counts its initial 0 among the ties, and gives each a third."""
    index = torch.tensor([[0, 1], [2, 2]]).repeat(1, copies)
    x = torch.zeros(3, 1, requires_grad=True)
    fused.GINConv(torch.nn.Identity(), eps=-1.0, aggr=aggr)(x, index).sum().backward()
    assert_close(x.grad, torch.tensor([[0.5], [0.5], [0.0]]))
    assert bool(iterations) == (copies > 1)


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_hub_is_summed_in_float32(name, dtype, iterations):
    """In 16 bits, a sum of equal terms would stop growing after some hundreds or thousands."""
    index = torch.stack([torch.arange(1, 5001), torch.zeros(5000, dtype=torch.int64)])
    index = torch.cat([index, index.flip(0)[:, :1]], 1)
    layer = pair(name, dtype, **FEW_HOPS.get(name, {}))[0]
    x = torch.linspace(0.01, 0.02, D).repeat(5001, 1).to(dtype)
    out = call(layer, x, index)
    assert not iterations
    assert out.dtype == dtype
    assert_close(out[:1], call(deepcopy(layer).double(), x.double(), index)[:1], torch.bfloat16)


@pytest.mark.parametrize("name", ATTENDING)
@pytest.mark.parametrize("edge_dim", [3, 40])
def test_edge_features_and_returned_weights(name, edge_dim, iterations):
    layers, index = pair(name, edge_dim=edge_dim), edges()
    x = torch.randn(N, D, dtype=torch.float64, requires_grad=True)
    attr = torch.randn(index.shape[1], edge_dim, dtype=x.dtype, requires_grad=True)

    def run(layer):
        out, (ends, weights) = layer(x, index, attr, return_attention_weights=True)
        return torch.cat([out.flatten(), weights.flatten(), ends.flatten()])[None]

    check_calls(*layers, run, [x, attr])
    assert not iterations


def test_edge_dropout_is_fresh_at_each_hop_and_unbiased(iterations):
    layer, x = fused.APPNP(2, 0.0, dropout=0.5, add_self_loops=False), torch.ones(4000, 1)
    ring = torch.stack([torch.arange(4000), torch.arange(4000).roll(1)])
    out = layer(x, ring)
    assert not iterations
    assert set(out.flatten().tolist()) == {0, 4}  # compounding masks would give 0 and 8
    assert abs(out.mean() - 1) < 0.15


def test_many_edges_many_hops_and_a_graph_go_to_the_kernels(iterations):
    x = torch.ones(N, D)
    fused.SAGEConv(D, D)(x, random_edges(N, 20_000))
    fused.APPNP(10, 0.1)(x, edges())
    fused.SAGEConv(D, D)(x, gf.Graph(edges(), num_nodes=N))
    assert len(iterations) == 3


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize("bad", [-1, N])
@pytest.mark.parametrize("edge", [[0, 1], [1, 0], [1, 1]], ids=["source", "target", "loop"])
def test_a_bad_id_is_named(name, bad, edge):
    index = torch.cat([edges(), bad * torch.tensor(edge)[:, None]], 1)
    with pytest.raises(ValueError, match=f"id {bad}"):
        call(pair(name)[0], torch.ones(N, D, dtype=torch.float64), index)


def test_other_bad_input_is_explained():
    layer, x, index = fused.GraphConv(D, D), torch.ones(N, D), edges()
    for arguments, message in [
        ((index.T,), r"shape \[2, E\]"),
        ((index[:, None],), r"shape \[2, E\]"),
        ((index.float(),), "int32 or int64"),
        ((index, torch.ones(3)), "one value for each edge"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(x, *arguments)
    with pytest.raises(ValueError, match="target id 5"):
        layer((x, x[:0]), torch.tensor([[0], [5]]))
