"""Whose normalisation and loops hold, and which graphs a batch knows it has."""

import pickle

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data

import graphfuse as gf
from graphfuse import models
from support import assert_close, features, random_edges

PAIR, X = torch.tensor([[0, 1], [1, 0]]), torch.tensor([[0.0], [4.0]])
VALUE, SCORE = X[:, None], torch.zeros(2, 1)
LAYERS = {
    "LGConv": lambda: gf.accelerate(pyg.LGConv()),
    "GCNConv": lambda: gf.accelerate(pyg.GCNConv(3, 3, normalize=False)),
    "TAGConv": lambda: gf.accelerate(pyg.TAGConv(3, 3)),
    "ChebConv": lambda: gf.accelerate(pyg.ChebConv(3, 3, 2, normalization="rw")),
    "GATConv": lambda: gf.accelerate(pyg.GATConv(3, 3, add_self_loops=False)),
    "FusedGCNPlus": lambda: gf.FusedGCNPlus(2, normalization="rw", self_loops=False),
}


def test_lgconv_adds_no_loops_to_a_graph():
    assert gf.accelerate(pyg.LGConv())(X, gf.Graph(PAIR)).flatten().tolist() == [4, 0]


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
def test_a_layers_options_hold_where_the_graph_names_none(build):
    layer, x, edges = build(), features(20, 3), random_edges(20, 60)
    graph = gf.Graph(edges, num_nodes=20)
    for given in (graph, pickle.loads(pickle.dumps(graph))):
        assert_close(layer(x, given), layer(x, edges))


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
def test_a_layer_refuses_a_graph_that_names_other_options(build):
    layer, x = build(), features(2, 3)
    assert_close(layer(x, gf.Graph(PAIR, self_loops=False)), layer(x, PAIR))
    with pytest.raises(ValueError, match=r"self_loops=True, but this .* has self_loops=False"):
        layer(x, gf.Graph(PAIR, self_loops=True))


def test_a_calls_keyword_holds_over_the_graphs():
    graph = gf.Graph(PAIR, self_loops=True)
    assert_close(gf.propagate(X, graph), torch.full((2, 1), 2.0))
    assert gf.propagate(X, graph, self_loops=False).flatten().tolist() == [4, 0]


AS_GIVEN = {
    "spmm": lambda api, graph: api.spmm(graph, X),
    "gat": lambda api, graph: api.gat(VALUE, SCORE, SCORE, graph),
    "gatv2": lambda api, graph: api.gatv2(VALUE, VALUE, SCORE[:1], graph),
    "dot_attention": lambda api, graph: api.dot_attention(VALUE, VALUE, VALUE, graph),
    "edge_softmax": lambda api, graph: api.edge_softmax(X, graph),
}


@pytest.mark.parametrize("api", [gf, gf.reference])
@pytest.mark.parametrize("call", AS_GIVEN.values(), ids=AS_GIVEN)
def test_an_op_refuses_the_options_that_it_would_ignore(api, call):
    plain = gf.Graph(PAIR, normalization=None, self_loops=False)
    assert torch.equal(call(api, plain), call(api, PAIR))
    for name, value in (("normalization", "sym"), ("self_loops", True)):
        with pytest.raises(ValueError, match=f"as given, but the graph was built with {name}"):
            call(api, gf.Graph(PAIR, **{name: value}))


@pytest.mark.parametrize("api", [gf, gf.reference])
@pytest.mark.parametrize("name", ["gat", "gatv2", "dot_attention"])
def test_attention_refuses_weights_that_it_would_ignore(api, name):
    for weighted in (gf.Graph(PAIR, torch.tensor([1.0, 0])), (X * X.T + 1).to_sparse_csr()):
        with pytest.raises(ValueError, match="the graph has weights"):
            AS_GIVEN[name](api, weighted)
    ones = torch.eye(2).flip(0).to_sparse_csr()
    assert torch.equal(AS_GIVEN[name](api, ones), AS_GIVEN[name](api, PAIR))


def dgl_batch(graphs):
    dgl = pytest.importorskip("dgl")
    return dgl.batch([dgl.graph(tuple(one.edge_index), num_nodes=10) for one in graphs])


BATCHES = {
    "PyG": Batch.from_data_list,
    "DGL": dgl_batch,
    "Graph": lambda graphs: pickle.loads(pickle.dumps(gf.Graph(Batch.from_data_list(graphs)))),
}
PER_GRAPH = {
    "FusedGCNPlus": lambda: gf.FusedGCNPlus(3, repulsion=0.5, norm=gf.FusedResNorm()),
    "gcn_plus": lambda: lambda x, graph: gf.gcn_plus(x, graph, K=2, repulsion=0.5),
    "gcn_plus_step": lambda: lambda x, graph: gf.gcn_plus_step(x, x, graph, repulsion=0.5),
    "gcn_plus_resnorm": lambda: lambda x, graph: gf.gcn_plus_resnorm(x, graph, K=2),
    "reference": lambda: lambda x, graph: gf.reference.gcn_plus_resnorm(x, graph, K=2),
    "models.GCN": lambda: models.GCN(6, 8, 3, norm="resnorm").eval(),
}


@pytest.mark.parametrize("join", BATCHES.values(), ids=BATCHES)
@pytest.mark.parametrize("build", PER_GRAPH.values(), ids=PER_GRAPH)
def test_a_batch_of_graphs_gives_each_graphs_own_result(join, build):
    graphs = [Data(scale * features(10, 6), random_edges(10, 30, seed=scale)) for scale in (1, 20)]
    call, x = build(), torch.cat([one.x for one in graphs])
    assert_close(call(x, join(graphs)), torch.cat([call(one.x, one.edge_index) for one in graphs]))


def test_self_loops_may_differ_where_every_node_has_its_loop():
    looped, layer = torch.tensor([[0, 1, 0, 1], [1, 1, 0, 1]]), gf.FusedGCNPlus(2)
    assert torch.equal(layer(X, gf.Graph(looped, self_loops=False)), layer(X, looped))
    assert torch.equal(gf.spmm(gf.Graph(looped, self_loops=True), X), gf.spmm(looped, X))
    with pytest.raises(ValueError, match="self_loops=False, but"):
        layer(X, gf.Graph(looped[:, [0, 1, 3]], self_loops=False))
