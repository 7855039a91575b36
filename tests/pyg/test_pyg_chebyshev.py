"""ChebConv against PyG's, in what the other layers do not share."""

import pytest
import torch
from pyg_cases import D, N, check_calls, edges, pair

import graphfuse as gf
from support import assert_close

LAMBDAS = {
    "none": None,
    "float": 3.0,
    "scalar": torch.tensor(2.5, dtype=torch.float64, requires_grad=True),
    "by graph": torch.tensor([1.5, 3.0], dtype=torch.float64, requires_grad=True),
}


@pytest.mark.parametrize("normalization", ["sym", "rw", None])
@pytest.mark.parametrize("kind", LAMBDAS)
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize(("K", "width"), [(2, 3), (4, 3), (4, 9)])
def test_every_option(normalization, kind, flow, K, width, iterations):
    layers = pair("ChebConv", K=K, out_channels=width, normalization=normalization, flow=flow)
    index, batch, lambda_max = edges(), torch.arange(N) % 2, LAMBDAS[kind]
    index = index[:, index[0] != 7]  # a node of degree 0 that still has edges
    x = torch.randn(N, D, dtype=torch.float64, requires_grad=True)
    learnt = torch.rand(index.shape[1], dtype=torch.float64, requires_grad=True)
    for weight in (None, learnt):
        leaves = [leaf for leaf in (x, weight, lambda_max) if isinstance(leaf, torch.Tensor)]
        check_calls(*layers, lambda m, w=weight: m(x, index, w, batch, lambda_max), leaves)
    assert iterations == [min(D, width)] * 2 * (K - 1)


@pytest.mark.parametrize("width", [3, 9])
def test_one_term_and_a_graph(width):
    x, index = torch.randn(N, D, dtype=torch.float64), edges()
    for K in (1, 3):
        ours, theirs = pair("ChebConv", K=K, out_channels=width, bias=False)
        assert_close(ours(x, gf.Graph(index, num_nodes=N)), theirs(x, index))


def test_a_laplacian_of_zeros_gives_pygs_nan():
    x, loops = torch.randn(N, D, dtype=torch.float64), torch.arange(3).expand(2, -1)
    outs = [layer(x, loops) for layer in pair("ChebConv", normalization=None)]
    torch.testing.assert_close(*outs, equal_nan=True)
