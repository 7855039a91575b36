"""Copies and pickles carry no layout."""

import copy
import io
import pickle

import torch

import graphfuse as gf
from support import assert_close, random_edges
from training_cases import E, N, with_gradient


def test_a_module_that_has_run_is_copied_saved_and_moved_without_its_caches(x):
    def build():
        return gf.FusedGCNPlus(2, norm=gf.FusedResNorm(track_running_stats=True)).double()

    module, edges = build(), random_edges(N, 5000)
    size = len(pickle.dumps(module))
    module(x, edges)
    assert len(pickle.dumps(module)) < size + 100
    file, restored = io.BytesIO(), build()
    torch.save(module.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    expected = module.eval()(x, edges)
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), restored):
        assert torch.equal(clone.eval()(x, edges), expected)
    assert_close(module.to(torch.float32)(x.float(), edges), expected)


def test_a_graph_that_has_run_is_copied_and_saved_without_its_layout(x):
    graph = gf.Graph(random_edges(N, E), torch.rand(E) + 0.5, num_nodes=N, normalization="rw")
    size = len(pickle.dumps(graph))
    expected = with_gradient(x, graph)
    assert len(pickle.dumps(graph)) < size + 100
    file = io.BytesIO()
    torch.save(graph, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for clone in (copy.deepcopy(graph), copy.copy(graph), loaded, graph.to("cpu")):
        assert torch.equal(with_gradient(x, clone), expected)


def _propagate_in_a_process(_, x, graph, expected):
    assert torch.equal(gf.propagate(x, graph), expected)


def test_a_graph_reaches_a_spawned_process(x):
    graph = gf.Graph(random_edges(N, E), torch.rand(E) + 0.5, num_nodes=N)
    torch.multiprocessing.spawn(_propagate_in_a_process, (x, graph, gf.propagate(x, graph)))


def test_a_shallow_copy_keeps_the_history_of_the_weights(x):
    logits = torch.randn(E, dtype=x.dtype, requires_grad=True)
    graph = gf.Graph(random_edges(N, E), num_nodes=N).with_weights(logits.sigmoid())
    outs = [gf.spmm(one, x).sum() for one in (graph, copy.copy(graph))]
    assert_close(*(torch.autograd.grad(out, logits, retain_graph=True)[0] for out in outs))
