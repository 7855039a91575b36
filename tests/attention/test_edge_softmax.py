"""The softmax over each target's edges, on every back end."""

import pytest
import torch
from attention_cases import E, S, T, block, tensors

import graphfuse as gf
from graphfuse._graph import snapshots
from support import DTYPES, assert_close, check_against_reference

each_api = pytest.mark.parametrize("api", [gf, gf.reference], ids=["fused", "reference"])


@pytest.mark.parametrize(
    ("dtype", "heads"), list(zip(DTYPES, [(), (19,), (4, 1), (3,)], strict=True))
)
def test_matches_the_reference(device, dtype, heads):
    edges = block(device=device)
    score = torch.randn(E, *heads).to(device, dtype)
    check_against_reference(lambda api, x: api.edge_softmax(x, edges).view(E, -1), score)


@each_api
def test_large_masked_and_non_finite_scores(device, api):
    inf, nan = torch.inf, torch.nan
    score = torch.tensor([5000, 5000, -5000, -5000, -inf, 1, -inf, -inf, nan, 0, inf, 0]).to(device)
    targets = torch.arange(12, device=device) // 2
    out = api.edge_softmax(score.requires_grad_(), torch.stack([0 * targets, targets]))
    assert_close(out, torch.tensor([0.5] * 4 + [0, 1, 0, 0] + [nan] * 4))
    out.backward(torch.tensor([1.0, 0.0] * 6, device=device))
    assert_close(score.grad, torch.tensor([0.25, -0.25] * 2 + [0] * 4 + [nan] * 4))


def test_a_hub(device):
    edges = torch.cat([block(), torch.ones(2, 1100, dtype=torch.int64)], 1).to(device)
    score = torch.randn(E + 1100, 2, device=device)
    check_against_reference(lambda api, x: api.edge_softmax(x, edges, num_targets=T), score)


def test_with_spmm_it_is_attention_on_one_snapshot(device, monkeypatch):
    edges, taken, take = block(device=device), [], snapshots.take_structure
    monkeypatch.setattr(snapshots, "take_structure", lambda *a: taken.append(a) or take(*a))
    value, source, target = tensors("gat", edges)
    expected = gf.gat(value, source, target, edges)
    score = torch.nn.functional.leaky_relu(source[edges[0]] + target[edges[1]], 0.2)
    weights = gf.edge_softmax(score, edges)
    assert_close(gf.spmm(edges, value, edge_weight=weights, num_targets=T), expected)
    assert len(taken) == 1


def test_ids_may_grow_between_calls(device):
    edges, score = block(device=device), torch.randn(E, device=device)
    gf.edge_softmax(score, edges)
    edges[:, :5] = S + 9
    assert_close(gf.edge_softmax(score, edges), gf.reference.edge_softmax(score, edges))


@each_api
def test_no_edges(api):
    assert api.edge_softmax(torch.ones(0, 2), torch.ones(2, 0).long()).shape == (0, 2)


@each_api
@pytest.mark.parametrize(
    ("score", "graph", "options", "message"),
    [
        (torch.ones(E + 1), block(), {}, r"score must have shape \[90\]"),
        (torch.ones(E).long(), block(), {}, "score must be float32"),
        (torch.ones(E), block(), {"num_targets": 3}, "target id 12"),
        (torch.ones(E), block() - 1, {}, "id -1"),
        (torch.ones(1), torch.tensor([[0], [10**9]]), {}, "renumber"),
        (torch.ones(E), gf.Graph(block(), num_nodes=(S, T)), {"num_targets": S}, "14 targets"),
    ],
)
def test_refusals(api, score, graph, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        api.edge_softmax(score, graph, **options)


@each_api
def test_weights_are_refused_unless_they_are_the_scores(api):
    edges, scores = torch.tensor([[0, 1], [2, 2]]), torch.tensor([1.0, 0.0])
    with pytest.raises(ValueError, match="has weights"):
        api.edge_softmax(torch.zeros(2), gf.Graph(edges, scores))
    matrix = torch.sparse_coo_tensor(
        edges.flip(0), scores, (3, 3), check_invariants=True
    ).coalesce()
    assert_close(api.edge_softmax(matrix.values(), matrix), scores.softmax(0))
