"""Dropping entries of P, anew at each step."""

import pytest
import torch

import graphfuse as gf
from support import assert_close, features, random_edges

N, E, D = 20, 70, 6


def sample(num_nodes=N, device="cpu"):
    return features(num_nodes, D, dtype=torch.float64, device=device)


def test_each_step_drops_its_own_entries(device):
    """On a ring, each row of P has one entry, so a node's result shows which hops survived."""
    size, p = 3000, 0.25
    ring = torch.stack([torch.arange(size), torch.arange(size).roll(-1)]).to(device)
    layer = gf.FusedGCNPlus(2, alpha=3.0, self_loops=False, dropout=p)
    out = layer(torch.ones(size, 1, device=device), ring)[:, 0]
    # With tau = 1/4, a kept entry is 3/4 / (1 - p) = 1.
    last_kept, both_kept = out > 0.3, out > 1
    assert out.unique().tolist() == pytest.approx([0.25, 0.5, 1.5])
    assert last_kept.float().mean().item() == pytest.approx(1 - p, abs=0.03)
    # The first hop into a node's source, given that the last hop into that source was dropped:
    first_kept = both_kept[last_kept & ~last_kept.roll(1)]
    assert first_kept.float().mean().item() == pytest.approx(1 - p, abs=0.06)


def test_dropout_is_seeded_and_the_same_on_every_back_end(device):
    x, edges = sample(device=device), random_edges(N, E, device=device)
    layer = gf.FusedGCNPlus(2, dropout=0.4)
    torch.manual_seed(1)
    first, second = layer(x, edges), layer(x, edges)
    assert not torch.allclose(first, second)
    torch.manual_seed(1)
    assert torch.equal(layer(x, edges), first)
    torch.manual_seed(1)
    with gf.use_backend("torch"):
        assert_close(first, layer(x, edges))
    assert torch.equal(layer.eval()(x, edges), gf.gcn_plus(x, edges, K=2))


@pytest.mark.parametrize("every_step", [True, False])
def test_backward_redraws_the_same_masks(every_step, device):
    layer = gf.FusedGCNPlus(
        2, repulsion=0.2, norm=gf.FusedResNorm(), every_step=every_step, dropout=0.4
    )
    edges = random_edges(N, E, device=device)

    def run(x, weight):
        torch.manual_seed(1)
        return layer(x, edges, weight)

    inputs = [sample(device=device), torch.rand(E, device=device).double() + 1]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True, check_undefined_grad=False)
    fused, plain = (
        torch.autograd.grad(run(*inputs).sin().sum(), inputs, create_graph=twice)
        for twice in (False, True)
    )
    for one, other in zip(fused, plain, strict=True):
        assert_close(one, other)


def test_dropout_is_unbiased_and_reaches_the_added_loops():
    x, edges = sample().abs() + 1, random_edges(N, E)
    layer = gf.FusedGCNPlus(2, dropout=0.2)
    mean = sum(layer(x, edges) for _ in range(1000)) / 1000
    assert (mean / gf.gcn_plus(x, edges, K=2) - 1).abs().max() < 0.1
    assert_close(gf.FusedGCNPlus(2, dropout=1.0)(x, edges), x / 10)
