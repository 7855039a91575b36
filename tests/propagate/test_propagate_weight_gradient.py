"""The gradient in the edge weights, and the memory that it takes."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import graphfuse as gf
from support import check_against_reference, features, random_edges
from training_cases import D, E, N


@pytest.mark.parametrize("normalization", ["sym", "rw", None])
@pytest.mark.parametrize("every_step", [True, False])
def test_weight_gradient_on_each_back_end(normalization, every_step, device):
    edges = random_edges(N, E, device=device)
    options = {"K": 2, "every_step": every_step, "repulsion": 0.2 if normalization else None}

    def run(lib, x, weight):
        graph = gf.Graph(edges, num_nodes=N, normalization=normalization).with_weights(weight)
        return lib.gcn_plus_resnorm(x, graph, **options)

    check_against_reference(run, features(N, D, device=device), torch.rand(E, device=device) + 0.5)


@pytest.mark.parametrize("every_step", [True, False])
def test_weight_gradient_holds_nothing_per_edge_and_feature(every_step, cpp):
    K, width, count = 4, 64, 1000
    x, weight = features(N, width), torch.rand(count, requires_grad=True)
    layer = gf.FusedGCNPlus(K, norm=gf.FusedResNorm(), every_step=every_step, dropout=0.1)
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled,
    ):
        layer(x, random_edges(N, count), weight).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profiled.events())
    assert K * x.nbytes <= largest < count * width * x.itemsize / 4
    matrices = sum(t.numel() for t in saved if t.shape[-2:] == x.shape and t is not x)
    assert matrices <= K * x.numel()
    assert sum(t.shape[-1:] == (count,) for t in saved) == 2  # edges and weights, but no masks
