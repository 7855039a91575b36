"""A layout lives for as long as it is needed, and no longer."""

import gc
import weakref

import pytest
import torch

import graphfuse as gf
from graphfuse._graph import cache, snapshots
from support import random_edges
from training_cases import E, N, smooth, with_gradient


def live_tensors():
    gc.collect()
    return sum(type(thing) is torch.Tensor for thing in gc.get_objects())


@pytest.mark.parametrize("kind", ["edge_index", "Graph", "csr", "compiled"])
def test_mini_batch_graphs_die_with_their_batch(x, kind):
    layer = gf.FusedGCNPlus(1)
    if kind == "compiled":
        layer.compile(fullgraph=True, backend="aot_eager")
    x.requires_grad_()

    def train(seed):
        graph = random_edges(N, E, seed=seed), torch.rand(E)
        if kind == "Graph":
            graph = [gf.Graph(*graph, num_nodes=N)]
        elif kind == "csr":
            graph = [torch.rand(N, N).round().to_sparse_csr()]
        layer(x, *graph).sum().backward()

    def held():
        return len(cache._entries), len(snapshots._structures), len(snapshots._adjacencies)

    train(0)
    tensors, before = live_tensors(), held()
    gc.disable()  # a GPU's memory cannot wait for the cycle collector
    try:
        for seed in range(2000 if kind == "edge_index" else 100):
            train(seed)
        assert held() == before
    finally:
        gc.enable()
    assert live_tensors() == tensors


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch 2.4 does not tell of retain_graph")
def test_a_kept_loss_keeps_no_graph_once_backward_has_run(x):
    graph = gf.Graph(random_edges(N, E), num_nodes=N)
    structure = weakref.ref(graph._adjacency.structure)
    loss = smooth(gf, x.requires_grad_(), graph).sum()
    del graph
    loss.backward(retain_graph=True)
    assert structure() is not None
    loss.backward()
    assert structure() is None


def test_offloading_saved_tensors_does_not_lay_the_graph_out_again(x, layouts):
    graph = gf.Graph(random_edges(N, E), 1 + torch.rand(E), num_nodes=N)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        offloaded = with_gradient(x, graph)
    assert torch.equal(offloaded, with_gradient(x, graph))
    assert len(layouts) == 1
