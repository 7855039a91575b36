"""What attention computes, on every back end."""

import math

import pytest
import torch
from attention_cases import KINDS, E, S, T, block, check, each_kind, tensors

import graphfuse as gf
from support import DTYPES, assert_close, seeded

each_api = pytest.mark.parametrize("api", [gf, gf.reference], ids=["fused", "reference"])
TERMS = [None, "raw", 3]


@each_api
def test_by_hand(device, api):
    """Each kind gives the two edges scores that differ by log 3."""

    def column(*values):
        return torch.tensor(values, device=device)[:, None, None]

    edges, gap = torch.tensor([[0, 1], [0, 0]], device=device), math.log(3)
    value, term = column(4.0, 8.0), column(0.0, 1.0)
    scores = column(-1.0, gap - 0.5)[..., 0], column(-1.0, 0.0)[..., 0]
    found = {
        7: api.gat(value, *scores, edges, negative_slope=0.25, edge_attr=term[..., 0]),
        5: api.gatv2(value, column(-20.0, 0.0), column(-gap)[0], edges, negative_slope=0.25),
        7.75: api.dot_attention(
            column(2.0, 0.0), 0 * value, value, edges, scale=gap / 2, edge_attr=term
        ),
    }
    for expected, out in found.items():
        assert out.flatten().tolist() == pytest.approx([expected, 0])


@each_kind
@pytest.mark.parametrize("term", TERMS)
def test_matches_the_reference(device, kind, term):
    """Each kind, and each edge term, meets three of the dtypes."""
    dtype, edges = DTYPES[(KINDS.index(kind) + TERMS.index(term)) % 4], block(device=device)
    graph = gf.Graph(edges, num_nodes=(S, T))
    check(kind, graph, tensors(kind, edges, term=term, dtype=dtype))


@each_kind
@pytest.mark.parametrize(("term", "return_weights"), [(None, False), (2, True)])
def test_both_dropouts_draw_the_masks_of_the_reference(device, kind, term, return_weights):
    edges = block(device=device)
    inputs = tensors(kind, edges, 2, term=term)
    check(kind, edges, inputs, dropout=0.3, edge_dropout=0.4, return_weights=return_weights)


@each_kind
def test_returned_weights_are_those_that_were_applied(device, kind):
    edges = block(device=device)
    inputs = tensors(kind, edges)
    out, weights = getattr(gf, kind)(*inputs, edges, dropout=0.5, return_weights=True)
    assert weights.shape == (E, 3)
    assert 0.35 < (weights == 0).float().mean() < 0.65
    value = inputs[2 if kind == "dot_attention" else 0]
    assert_close(out, gf.reference.spmm(edges, value, edge_weight=weights, num_targets=T))


def test_edge_dropout_is_attention_on_the_remaining_edges(device):
    edges = block(device=device)
    inputs = tensors("gatv2", edges)
    out, weights = seeded(gf.gatv2)(*inputs, edges, edge_dropout=0.7, return_weights=True)
    remains = weights[:, 0] > 0
    assert torch.equal(weights > 0, remains[:, None].expand_as(weights))
    assert 0.15 < remains.float().mean() < 0.45
    assert len(edges[1, remains].unique()) < len(edges[1].unique())  # some target lost them all
    assert_close(out, gf.reference.gatv2(*inputs, edges[:, remains]))


def test_a_loss_on_the_weights_alone(device):
    edges = block(device=device)
    inputs, grad = tensors("gat", edges, dtype=torch.float64), torch.randn(E, 3, device=device)
    found = []
    for api in (gf, gf.reference):
        leaves = [x.clone().requires_grad_() for x in inputs]
        weights = api.gat(*leaves, edges, return_weights=True)[1]
        found.append(torch.autograd.grad(weights, leaves, grad.double(), materialize_grads=True))
    for actual, expected in zip(*found, strict=True):
        assert_close(actual.flatten(), expected.flatten())  # some entries cancel to nothing
