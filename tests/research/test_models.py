import sys

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.explain.algorithm.utils import set_masks

import graphfuse as gf
from graphfuse import models
from graphfuse.models._features import dropout, project
from support import seeded

N, F, HIDDEN, CLASSES = 17, 9, 6, 3
MODELS = [models.GCNPlus, models.GCNStar, models.APPNP, models.GCN, models.GraphSAGE, models.GATv2]


@pytest.fixture
def data():
    """Features with an empty row and column, and an undirected graph with an isolated node."""
    torch.manual_seed(0)
    x = torch.rand(N, F, dtype=torch.float64) * (torch.rand(N, F) < 0.4)
    x[2], x[:, -1] = 0, 0
    upper = (torch.rand(N - 1, N - 1) < 0.25).triu(1)
    return x, (upper | upper.T).nonzero().T


def make(kind, *widths, **options):
    model = kind(*(widths or (F, HIDDEN, CLASSES)), **options).double().eval()
    for bias in model.biases:
        torch.nn.init.normal_(bias)
    return model


def dense_kernel(edge_index, alpha, beta, normalization="sym"):
    """Theorem 2's matrix."""
    adjacency = torch.eye(N, dtype=torch.float64)
    adjacency[edge_index[1], edge_index[0]] = 1
    degree = adjacency.sum(1, keepdim=True)
    scale = (degree * degree.T).sqrt() if normalization == "sym" else degree
    return adjacency / scale + beta * (N * torch.eye(N) - 1) / degree / (alpha + beta)


@pytest.mark.parametrize("normalization", ["sym", "rw"])
@pytest.mark.parametrize("classes", [CLASSES, 2 * HIDDEN])
def test_gcn_plus_is_equation_12(data, normalization, classes):
    x, edge_index = data
    options = {"K": 5, "alpha": 4.0, "repulsion": N / 32, "normalization": normalization}
    model = make(models.GCNPlus, F, HIDDEN, classes, **options)
    widths = []
    model.propagation.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    kernel, mu = dense_kernel(edge_index, 4, 1 / 32, normalization), 1 - 1 / (5 + 1 / 32)
    z = h = (x @ model.weights[0] + model.biases[0]).relu()
    for _ in range(5):
        z = mu * kernel @ z + (1 - mu) * h
    torch.testing.assert_close(model(x, edge_index), z @ model.weights[1] + model.biases[1])
    assert widths == [min(HIDDEN, classes)]


def test_gcn_plus_with_resnorm_at_every_step_runs_at_hidden_width(data):
    x, edge_index = data
    model = make(models.GCNPlus, K=3, norm="resnorm", every_step=True, e=0.3)
    h = (x @ model.weights[0] + model.biases[0]).relu()
    z = gf.reference.gcn_plus_resnorm(h, edge_index, K=3, e=0.3, every_step=True)
    torch.testing.assert_close(model(x, edge_index), z @ model.weights[1] + model.biases[1])


def test_gcn_star_stacks_the_first_order_kernel(data):
    x, edge_index = data
    model = make(models.GCNStar, layers=3, alpha=0.5, repulsion=N / 32)
    h = x
    for weight, bias in zip(model.weights, model.biases, strict=True):
        logits = dense_kernel(edge_index, 0.5, 1 / 32) @ h @ weight + bias
        h = logits.relu()
    torch.testing.assert_close(model(x, edge_index), logits)


def pyg_layer(model, layer):
    weight, bias = model.weights[layer].T, model.biases[layer]
    if isinstance(model, models.GCN):
        conv, state = pyg.GCNConv, {"lin.weight": weight, "bias": bias}
    else:
        state = dict(zip(("lin_l.weight", "lin_r.weight"), weight.chunk(2), strict=True))
        conv, state["lin_l.bias"] = pyg.SAGEConv, bias
    if isinstance(model, models.GATv2):
        conv = pyg.GATv2Conv
        state |= {"lin_l.bias": 0 * bias, "lin_r.bias": 0 * bias, "bias": bias}
        state["att"] = model.attentions[layer].att
        _, heads, width = state["att"].shape
        module = conv(weight.shape[1], width, heads).double()
    else:
        module = conv(weight.shape[1], len(bias)).double()
    module.load_state_dict(state)
    return module


@pytest.mark.parametrize("kind", [models.GCN, models.GraphSAGE, models.GATv2])
@pytest.mark.parametrize("layers", [1, 3])
def test_backbones_match_pyg_with_resnorm_on_every_layer(data, kind, layers):
    x, edge_index = data
    model, h = make(kind, layers=layers, norm="resnorm", gamma=0.3), x
    for layer in range(layers):
        logits = gf.reference.resnorm(pyg_layer(model, layer)(h, edge_index), gamma=0.3)
        h = logits.relu()
    torch.testing.assert_close(model(x, edge_index), logits)


def test_gatv2_with_heads_matches_pyg(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    x, edge_index = data[0].requires_grad_(), torch.cat([torch.tensor([[3], [3]]), data[1]], 1)
    model = make(models.GATv2, heads=3, attention_dropout=0.5, dropout=0.0)
    graphs = edge_index, edge_index.int(), gf.Graph(edge_index, num_nodes=N), edge_index.numpy()
    outs = [model(x, graph) for graph in graphs]
    dropped = model.train()(x, edge_index)
    monkeypatch.undo()
    shapes = {key: value.shape for key, value in model.attentions.state_dict().items()}
    assert shapes == {"0.att": (1, 3, HIDDEN // 3), "1.att": (1, 1, CLASSES)}
    expected = pyg_layer(model, 1)(pyg_layer(model, 0)(x, edge_index).relu(), edge_index)
    torch.testing.assert_close(outs, [expected] * 4)
    grads = [torch.autograd.grad(out.square().sum(), x) for out in (outs[2], expected)]
    torch.testing.assert_close(*grads)
    assert not torch.allclose(dropped, expected)


@pytest.mark.parametrize("kind", [models.GCN, models.GraphSAGE, models.GATv2, models.APPNP])
def test_an_explainers_edge_mask_is_refused(data, kind):
    with pytest.raises(TypeError, match="edge mask would not reach"):
        set_masks(make(kind), torch.zeros(data[1].shape[1]), data[1])


NORMS = {
    "none": lambda z: z,
    "resnorm": gf.reference.resnorm,
    "nodenorm": lambda z: z / (z.var(1, correction=0, keepdim=True) + 1e-5) ** 0.25,
    "pairnorm": pyg.PairNorm(),
    "graphnorm": pyg.GraphNorm(CLASSES).double(),
    "pairnorm-resnorm": lambda z: gf.reference.resnorm(pyg.PairNorm()(z)),
}


@pytest.mark.parametrize("norm", NORMS)
def test_appnp_matches_pyg_followed_by_the_norm(data, norm):
    x, edge_index = data
    model = make(models.APPNP, K=4, alpha=4.0, norm=norm)
    h = (x @ model.weights[0] + model.biases[0]).relu() @ model.weights[1] + model.biases[1]
    expected = NORMS[norm](pyg.APPNP(4, alpha=0.2)(h, edge_index))
    torch.testing.assert_close(model(x, edge_index), expected)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("norm", ["resnorm", "diffgroupnorm"])
def test_sparse_and_dense_features_give_the_same_gradients(data, kind, norm):
    x, edge_index = data
    model = make(kind, norm=norm)
    graph, target = model.build_graph(edge_index, N), torch.randn(N, CLASSES)
    dense, *sparse = (
        torch.autograd.grad((model(form, graph) * target).sum(), list(model.parameters()))
        for form in (x, models.SparseFeatures(x).to("cpu"), x.to_sparse_csr())
    )
    torch.testing.assert_close(sparse, [dense, dense])


def test_backward_sees_the_same_dropped_entries_as_forward(data):
    dropped = dropout(models.SparseFeatures(data[0].float()), 0.5)
    identity, grad = torch.eye(F, requires_grad=True), torch.randn(N, F)
    x = project(dropped, identity)
    assert 0 < x.count_nonzero() < data[0].count_nonzero()
    torch.testing.assert_close(torch.autograd.grad(x, identity, grad)[0], x.T @ grad)


@pytest.mark.parametrize("norm", ["none", "resnorm"])
def test_training_is_the_papers_line_with_or_without_a_hook_on_the_norm(data, norm):
    x, edges = data[0].float(), data[1]
    model, seen = models.GCN(F, 8, 3, norm=norm, dropout=0.4), []
    (first, second), (bias, _) = model.weights, model.biases

    def by_hand():
        hidden = model.norms[0](gf.propagate(gf.dropout(x, 0.4) @ first, edges) + bias)
        return hidden, model.norms[1](gf.propagate(gf.dropout(hidden.relu(), 0.4) @ second, edges))

    hidden, logits = seeded(by_hand)()
    torch.testing.assert_close(seeded(model)(x, edges), logits)
    model.norms[0].register_forward_hook(lambda _, __, out: seen.append(out))
    torch.testing.assert_close(seeded(model)(x, edges), logits)
    torch.testing.assert_close(seen, [hidden])


def test_a_global_hook_sees_every_norm(data):
    model, seen = models.GCN(F, 8, 3, norm="resnorm").double(), []
    with torch.nn.modules.module.register_module_forward_hook(lambda one, *_: seen.append(one)):
        model(*data)
    assert seen == [*model.norms, model]


def test_appnp_refuses_an_alpha_that_looks_like_a_teleport_probability():
    with pytest.raises(ValueError, match=r"pass teleport=0\.2$"):
        models.APPNP(F, HIDDEN, CLASSES, alpha=0.2)
    assert models.APPNP(F, HIDDEN, CLASSES, teleport=0.8).propagation.alpha == pytest.approx(0.25)
    assert models.GCNPlus(F, HIDDEN, CLASSES, alpha=0.2).propagation.alpha == 0.2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: models.GCN(4, 4, 2, norm="batchnorm"), "norm must be one of"),
        (lambda: models.GCN(4, 4, 2, layers=0), "layers must be at least 1"),
        (lambda: models.APPNP(4, 4, 2, dropout=1.0), "dropout must be in"),
        (lambda: models.GATv2(4, 4, 2, heads=3), "divide the hidden width, 4; got 3"),
        (lambda: models.GATv2(4, 4, 2, heads=0), "heads must be at least 1"),
        (lambda: models.GATv2(4, 4, 2, attention_dropout=1.0), "attention_dropout must be in"),
        (lambda: models.GCNPlus(4, 4, 2, every_step=True), "every_step needs"),
        (lambda: models.GCN(4, 4, 2)(torch.eye(3), torch.tensor([[0], [1]])), "x has 3 features"),
        (lambda: models.GCNStar(4, 4, 2, repulsion=1.0), "repulsion must lie in"),
        (lambda: models.GCNPlus(4, 4, 2, normalization="row"), "normalization must be"),
        (
            lambda: models.GraphSAGE(2, 4, 2)(
                torch.eye(2), gf.Graph(torch.eye(2).long(), normalization="sym")
            ),
            "this GraphSAGE has normalization='rw'",
        ),
        (lambda: models.SparseFeatures(torch.eye(3, requires_grad=True)), "constants"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_gatv2_refuses_what_it_would_ignore(data):
    (x, edge_index), model = data, make(models.GATv2)
    with pytest.raises(ValueError, match="has weights"):
        model(x, gf.Graph(edge_index, torch.rand(edge_index.shape[1]), num_nodes=N))
    with pytest.raises(ValueError, match="normalization='sym'"):
        model(x, gf.Graph(edge_index, num_nodes=N, normalization="sym"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [models.GCN, models.GraphSAGE, models.GATv2, models.APPNP])
def test_a_model_is_exported_for_any_size(data, kind):
    model, (n, e) = make(kind), (torch.export.Dim(name, min=2) for name in "ne")
    program = torch.export.export(model, data, dynamic_shapes=({0: n}, {1: e})).module()
    small = data[0][:3], torch.tensor([[0, 1], [1, 2]])
    torch.testing.assert_close(program(*small), model(*small))


def test_gatv2_is_traced(data):
    model, small = make(models.GATv2), (data[0][:3], torch.tensor([[0, 1], [1, 2]]))
    torch.testing.assert_close(torch.jit.trace(model, data)(*small), model(*small))
