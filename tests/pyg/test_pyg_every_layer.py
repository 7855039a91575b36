"""Every layer of PyG that needs no optional package, captured."""

import pytest
import torch
import torch_geometric.nn as pyg
from captured_cases import FEATURES, Allocations, captured, check, inputs
from torch.nn import Linear, ReLU, Sequential

from graphfuse._ops.aggregate import plain

D, F = 64, FEATURES
METADATA = ["a"], [("a", "to", "a")]
NEED_A_PACKAGE = {"DynamicEdgeConv", "FusedGATConv", "GravNetConv", "PANConv", "SplineConv"}


def mlp(a, b):
    return Sequential(Linear(a, b), ReLU(), Linear(b, b))


def taking(*names):
    return lambda layer, data: layer(*(getattr(data, name) for name in names))


def hetero(layer, data):
    return layer({"a": data.x}, {METADATA[1][0]: data.index})


def mesh(layer, data):
    """Each node has four edges in a row."""
    sources = torch.arange(len(data.x)).repeat_interleave(4)
    return layer(data.x, torch.stack([sources, data.index[1, : len(sources)]]))


PLAIN, WEIGHTED = taking("x", "index"), taking("x", "index", "weight")
FEATURED, TYPED = taking("x", "index", "attr"), taking("x", "index", "kind")
POINTS, INITIAL = taking("x", "pos", "index"), taking("x", "x", "index")
LAYERS = {
    "AGNNConv": ((), PLAIN),
    "APPNP": ((3, 0.1), PLAIN),
    "ARMAConv": ((D, D, 2, 2), PLAIN),
    "CGConv": ((D, F), FEATURED),
    "ChebConv": ((D, D, 3), PLAIN),
    "ClusterGCNConv": ((D, D), PLAIN),
    "DNAConv": ((D, 2, 2), lambda f, d: f(torch.stack([d.x, d.x.sin()], 1), d.index)),
    "EGConv": ((D, D, ["symnorm", "max", "std"], 2, 2), PLAIN),
    "EdgeConv": ((mlp(2 * D, D),), PLAIN),
    "FAConv": ((D,), INITIAL),
    "FastRGCNConv": ((D, 4, 3), TYPED),
    "FeaStConv": ((D, D, 2), PLAIN),
    "FiLMConv": ((D, D, 3), TYPED),
    "GATConv": ((D, D // 2, 2, {"edge_dim": F}), FEATURED),
    "GATv2Conv": ((D, D // 2, 2, {"edge_dim": F}), FEATURED),
    "GCN2Conv": ((D, 0.1), INITIAL),
    "GCNConv": ((D, D), WEIGHTED),
    "GENConv": ((D, D, {"edge_dim": F, "learn_t": True}), FEATURED),
    "GINConv": ((mlp(D, D),), PLAIN),
    "GINEConv": ((mlp(D, D), {"edge_dim": F}), FEATURED),
    "GMMConv": ((D, D, F, 2), FEATURED),
    "GatedGraphConv": ((D, 2), PLAIN),
    "GeneralConv": ((D, D, F, {"attention": True, "heads": 2}), FEATURED),
    "GraphConv": ((D, D), WEIGHTED),
    "HANConv": ((D, D, METADATA, 2), hetero),
    "HEATConv": (
        (D, D, 2, 3, 4, F, 4, 2),
        lambda f, d: f(d.x, d.index, torch.arange(len(d.x)) % 2, d.kind, d.attr),
    ),
    "HGTConv": ((D, D, METADATA, 2), hetero),
    "HypergraphConv": ((D, D), PLAIN),
    "LEConv": ((D, D), WEIGHTED),
    "LGConv": ((), PLAIN),
    "MFConv": ((D, D), PLAIN),
    "MeshCNNConv": ((D, D), mesh),
    "MixHopConv": ((D, D), PLAIN),
    "NNConv": ((D, 2, Linear(F, 2 * D)), FEATURED),
    "PDNConv": ((D, D, F, 4), FEATURED),
    "PNAConv": ((D, D, ["mean", "max", "std"], ["identity"], torch.ones(9), F, 2), FEATURED),
    "PPFConv": (
        (mlp(D + 4, D),),
        lambda f, d: f(d.x, d.pos.detach(), d.pos.detach().cos(), d.index),
    ),
    "PointGNNConv": ((Linear(D, 3), mlp(D + 3, D), Linear(D, D)), POINTS),
    "PointNetConv": ((mlp(D + 3, D),), POINTS),
    "PointTransformerConv": ((D, D), POINTS),
    "RGATConv": ((D, 4, 3), TYPED),
    "RGCNConv": ((D, D, 3), TYPED),
    "ResGatedGraphConv": ((D, D, {"edge_dim": F}), FEATURED),
    "SAGEConv": ((D, D, ["mean", "std", "max"]), PLAIN),
    "SGConv": ((D, D, 2), PLAIN),
    "SSGConv": ((D, D, 0.1, 2), PLAIN),
    "SignedConv": ((D, D, True), lambda f, d: f(d.x, d.index, d.index.flip(0))),
    "SimpleConv": (("max",), WEIGHTED),
    "SuperGATConv": ((D, D // 2, 2), lambda f, d: f.eval()(d.x, d.index)),
    "TAGConv": ((D, D), PLAIN),
    "TransformerConv": ((D, D // 2, 2, {"edge_dim": F}), FEATURED),
    "WLConvContinuous": ((), WEIGHTED),
}
STORE_MESSAGES = {"MeshCNNConv", "PNAConv"}


def built(name):
    if not hasattr(pyg.conv, name):
        pytest.skip(f"this PyG has no {name}")
    arguments, call = LAYERS[name]
    named = arguments[-1] if arguments and isinstance(arguments[-1], dict) else None
    return getattr(pyg.conv, name)(*arguments[: -1 if named else None], **named or {}), call


def test_no_layer_is_missing_here():
    classes = [getattr(pyg.conv, name) for name in pyg.conv.__all__]
    names = {cls.__name__ for cls in classes if issubclass(cls, pyg.MessagePassing)}
    assert names - {"MessagePassing"} - NEED_A_PACKAGE <= set(LAYERS)


@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients_are_pygs(name):
    hows = check(*built(name), inputs(width=D))
    assert name == "MeshCNNConv" or hows - {"as it was"}


@pytest.mark.parametrize("name", sorted(set(LAYERS) - STORE_MESSAGES))
def test_nothing_is_stored_for_each_edge_and_feature(name, monkeypatch):
    monkeypatch.setattr(plain, "_CPU_ELEMENTS", 1 << 17)
    (layer, call), data = built(name), inputs(edges=12_000, width=D)
    layer, allocations = captured(layer.double()), Allocations()
    with allocations:
        outs = call(layer, data)
        (outs["a"] if isinstance(outs, dict) else outs).sum().backward()
    assert 0 < allocations.largest < 12_000 * D // 4


def test_pyg_itself_stores_them():
    (layer, call), allocations = built("GINEConv"), Allocations()
    with allocations:
        call(layer.double(), inputs(edges=12_000, width=D))
    assert allocations.largest >= 12_000 * D


@pytest.mark.parametrize(
    "options",
    [
        {"aggr": "softmax_sg"},
        {"aggr": "softmax", "t": 0.3},
        {"aggr": "powermean", "p": 2.0, "learn_p": True},
        {"aggr": pyg.SoftmaxAggregation(learn=True, channels=16)},
        {"aggr": ["softmax", "min", "var"]},
        {"aggr": "median"},
        {"aggr": "mul"},
        {"aggr": "add", "msg_norm": True, "flow": "target_to_source"},
    ],
    ids=str,
)
def test_the_aggregations_of_deepergcn(options):
    check(pyg.GENConv(16, 16, **options), taking("x", "index", "wide"))


@pytest.mark.parametrize("name", ["GINEConv", "GENConv", "GATv2Conv", "EdgeConv"])
def test_on_every_back_end(name, backend, device):
    (layer, call), data = built(name), inputs(12, 40, D)
    for key, x in vars(data).items():
        setattr(data, key, x.detach().to(device).requires_grad_(x.requires_grad))
    check(layer.to(device), call, data)
