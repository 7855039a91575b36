"""No argument is ignored, overridden or mistaken for another in silence."""

import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.nn import GCNConv, MessagePassing, Sequential, to_hetero

import graphfuse as gf
from graphfuse._graph import snapshots
from support import assert_close, check_against_reference, features, random_edges

N, E, D = 20, 70, 4
EDGES = random_edges(N, E)
each_library = pytest.mark.parametrize("lib", [gf, gf.reference], ids=["fused", "reference"])
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@each_library
@pytest.mark.parametrize(
    "asked",
    [
        {"normalization": "sym"},
        {"self_loops": True},
        {"edge_weight": 0.5 + torch.arange(E) / E},
        {"edge_weight": torch.arange(E) - 50, "normalization": None},
    ],
    ids=lambda asked: " ".join(asked),
)
def test_keywords_hold_over_a_graphs_own_and_share_its_layout(lib, asked, monkeypatch):
    x = features(N, D)
    own = {"edge_weight": 1 + torch.rand(E), "normalization": "rw", "self_loops": False}
    expected = gf.reference.propagate(x, gf.Graph(EDGES, num_nodes=N, **own | asked), (1, 2, 3))
    assert_close(lib.propagate(x, EDGES, (1, 2, 3), **own | asked), expected)
    graph = gf.Graph(EDGES, num_nodes=N, **own)
    before = lib.propagate(x, graph)
    monkeypatch.delattr(snapshots, "take_structure")
    assert_close(lib.propagate(x, graph, (1, 2, 3), **asked), expected)
    assert torch.equal(lib.propagate(x, graph), before)


def test_weights_beside_a_graph_get_a_gradient(device):
    graph = gf.Graph(EDGES.to(device), num_nodes=N)
    inputs = features(N, D, device=device), 0.5 + torch.rand(E, device=device)
    check_against_reference(lambda lib, x, w: lib.propagate(x, graph, edge_weight=w), *inputs)


@each_library
def test_edge_weights_in_the_place_of_the_coefficients(lib):
    x, weight = features(N, D), torch.rand(E)
    learnt = weight.clone().requires_grad_()
    for mistaken in (weight, learnt, weight[:, None], weight.numpy(), None):
        for graph in (EDGES, gf.Graph(EDGES, num_nodes=N)):
            with pytest.raises((ValueError, TypeError), match="edge_weight="):
                lib.propagate(x, graph, mistaken)
    short, few = weight[:3], EDGES[:, :3]
    assert_close(lib.propagate(x, EDGES, short), lib.propagate(x, EDGES, short.tolist()))
    assert_close(lib.propagate(x, few, coefficients=short), lib.propagate(x, few, short.tolist()))
    for graph, mistaken in ((few, short), (EDGES, torch.zeros(2000))):
        with pytest.raises(ValueError, match="edge_weight="):
            lib.propagate(x, graph, mistaken)


@each_library
def test_too_many_steps_are_refused(lib):
    x, learnt = features(N, D), torch.ones((), requires_grad=True)
    for attempt in [
        lambda: lib.gcn_plus(x, EDGES, K=10**12),
        lambda: lib.propagate(x, EDGES, range(10**12)),
        lambda: lib.propagate(x, EDGES, learnt.expand(10**12), edge_weight=torch.ones(E)),
        lambda: gf.FusedGCNPlus(1_000_001),
    ]:
        with pytest.raises(ValueError, match="at most 1,000,000"):
            attempt()


def test_a_pyg_batch_compiles_whole():
    def run(data):
        return gf.gcn_plus(data.x, data, K=1, repulsion=0.1, batch=data.batch)

    data = Batch.from_data_list([Data(features(N, D), EDGES)] * 2)
    assert_close(torch.compile(run, fullgraph=True, backend="eager")(data), run(data))


@each_library
def test_batch_size_without_batch_is_idle(lib):
    assert torch.equal(lib.resnorm(x := features(N, D), None, 2), lib.resnorm(x))


class Holder(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index):
        return self.layer(x, edge_index)


def test_an_explainers_edge_mask_is_refused():
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    steps = [(layer, "x, edge_index -> x") for layer in (GCNConv(D, D), gf.FusedGCNPlus(1))]
    model, x = Sequential("x, edge_index", steps), features(N, D)

    def explain(**masks):
        Explainer(model, GNNExplainer(epochs=1), "model", config, **masks)(x, EDGES)

    explain(node_mask_type="attributes")
    with pytest.raises(TypeError, match="edge mask would not reach FusedGCNPlus"):
        explain(edge_mask_type="object")


def test_to_hetero_is_refused_unless_a_pyg_layer_holds_it():
    class Conv(Holder, MessagePassing):
        pass

    x, relations = features(N, D), {("v", "a", "v"): EDGES, ("v", "b", "v"): EDGES.flip(0)}
    metadata, layer = (["v"], list(relations)), gf.FusedGCNPlus(1)
    with pytest.raises(TypeError, match=r"graphfuse\.pyg\.APPNP"):
        to_hetero(Holder(layer), metadata)

    class Function(torch.nn.Module):
        def forward(self, x, edge_index):
            return gf.propagate(x, edge_index)

    with pytest.raises(TypeError, match="results of propagate over the relations"):
        to_hetero(Function(), metadata)
    out = to_hetero(Holder(Conv(layer)), metadata)({"v": x}, relations)
    assert_close(out["v"], layer(x, EDGES) + layer(x, EDGES.flip(0)))


@pytest.mark.parametrize("every_step", [False, True])
@pytest.mark.parametrize("scope", ["module", "global"])
def test_hooks_on_the_norm_are_called(every_step, scope):
    norm, seen = gf.FusedResNorm(), []
    layer = gf.FusedGCNPlus(3, repulsion=0.2, norm=norm, every_step=every_step, dropout=0.3)
    x, batch = features(N, D, dtype=torch.float64).requires_grad_(), torch.arange(N) % 2

    def run():
        torch.manual_seed(0)
        out = layer(x, EDGES, None, batch)
        return torch.stack([out, *torch.autograd.grad(out, x, x.detach())])

    expected, everywhere = run(), torch.nn.modules.module.register_module_forward_hook
    register = norm.register_forward_hook if scope == "module" else everywhere
    with register(lambda module, *_: seen.append(module)):
        assert_close(run(), expected)
    assert seen.count(norm) == (3 if every_step else 1)


def test_a_subclass_of_the_norm_has_its_way():
    class Doubled(gf.FusedResNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    x, layer = features(N, 2, D), gf.FusedGCNPlus(2, norm=Doubled(node_dim=0), node_dim=0)
    assert_close(layer(x, EDGES), 2 * gf.gcn_plus_resnorm(x, EDGES, K=2, node_dim=0))
