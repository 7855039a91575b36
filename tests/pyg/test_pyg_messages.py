"""Whatever needs per-edge messages takes PyG's path, and gives PyG's results."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from pyg_cases import BASIC, NORMALIZING, D, N, call, check_same, edges, in_format, pair
from torch_geometric import EdgeIndex
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import graphfuse as gf
import graphfuse.pyg as fused
from support import assert_close

each_layer = pytest.mark.parametrize("name", BASIC)


@pytest.fixture
def x():
    return torch.randn(N, D, dtype=torch.float64)


@pytest.mark.parametrize("name", NORMALIZING)
@pytest.mark.parametrize(
    ("aggr", "form"),
    [("mean", "edge_index"), ("max", "edge_index"), ("mean", "csr"), ("max", "SparseTensor")],
)
def test_another_aggregation(name, aggr, form, x):
    ours, theirs = pair(name, aggr=aggr)
    # PyG's GCN2Conv overwrites the aggregate, which the gradient of max needs.
    theirs.register_propagate_forward_hook(lambda _, inputs, out: out.clone())
    check_same(ours, theirs, x, edges(), form=form)


@each_layer
@pytest.mark.parametrize("stage", ["propagate", "message", "aggregate"])
def test_hooks_run_until_they_are_removed(name, stage, x):
    layers = pair(name)
    plain = call(layers[0], x, edges())
    handles = [
        getattr(layer, f"register_{stage}_forward_hook")(lambda _, inputs, out: 2 * out + 1)
        for layer in layers
    ]
    check_same(*layers, x, edges())
    assert not torch.allclose(call(layers[0], x, edges()), plain)
    handles[0].remove()
    assert torch.equal(call(layers[0], x, edges()), plain)


@each_layer
def test_an_explainers_mask(name, x):
    ours, theirs = pair(name)
    index = edges()
    mask = torch.randn(index.shape[1], dtype=torch.float64, requires_grad=True)
    gradients = []
    for layer in (copy.deepcopy(ours), theirs):
        set_masks(layer, mask, index)
        gradients += torch.autograd.grad(call(layer, x, index).square().sum(), mask)
        clear_masks(layer)
    assert_close(*gradients)
    check_same(ours, theirs, x, index)


def test_gnn_explainer_after_accelerate(x):
    model = pyg.GCN(D, 8, 2, 3)
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    masks = []
    for one in (gf.accelerate(copy.deepcopy(model)), model):
        torch.manual_seed(1)
        explainer = Explainer(one, GNNExplainer(epochs=3), "model", config, edge_mask_type="object")
        masks.append(explainer(x.float(), edges(), index=1).edge_mask)
    assert masks[1].any()
    assert_close(*masks)


def test_an_overridden_message_is_used(x):
    class Doubled(fused.LGConv):
        def message(self, x_j, edge_weight):
            return 2 * super().message(x_j, edge_weight)

    assert_close(Doubled()(x, edges()), 2 * pyg.LGConv()(x, edges()))


def doubled(function):
    return lambda *arguments, **keywords: 2 * function(*arguments, **keywords).tanh()


EDITS = {
    "propagate": lambda layer: setattr(layer, "propagate", doubled(layer.propagate)),
    "lin.forward": lambda layer: setattr(layer.lin, "forward", doubled(layer.lin.forward)),
    "lin.bias": lambda layer: setattr(
        layer.lin, "bias", torch.nn.Parameter(layer.lin.weight.detach().sum(1))
    ),
    "aggr_module hook": lambda layer: layer.aggr_module.register_forward_hook(
        lambda _, inputs, out: 2 * out
    ),
    "aggr": lambda layer: setattr(layer, "aggr", "mean"),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("name", "width"), [("GCNConv", 9), ("SGConv", 2)])  # both reorder
def test_an_edit_to_one_layer_is_honoured(name, width, edit, x):
    layers = pair(name, out_channels=width)
    for layer in layers:
        EDITS[edit](layer)
    check_same(*layers, x, edges(), form="csr" if edit == "aggr" else "edge_index")


def test_a_layer_is_fused_again_after_an_explainer(x):
    ours, theirs = pair("GCNConv")
    index = edges()
    for layer in (ours, theirs):
        set_masks(layer, torch.ones(index.shape[1]), index)
        clear_masks(layer)
    graph, expected = gf.Graph(index, num_nodes=N), ours(x, index)
    torch.compiler.reset()
    for layer in (ours, gf.accelerate(theirs)):  # PyG's path would refuse the Graph
        assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x, graph), expected)


@each_layer
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
def test_torch_func(name, transform, x):
    index = edges()
    assert_close(
        *(transform(lambda x, m=layer: call(m, x, index).square().sum())(x) for layer in pair(name))
    )


def test_bipartite_features(x):
    index = edges()
    inputs = (x, x[:5]), index[:, index[1] < 5]
    assert_close(fused.LGConv(normalize=False)(*inputs), pyg.LGConv(normalize=False)(*inputs))


def test_sgconv_spreads_a_nan_only_along_edges(x):
    x[3] = torch.nan
    index = edges()
    ours, theirs = pair("SGConv", K=1, add_self_loops=False, aggr="mean")
    index = index[:, index[0] != index[1]]
    torch.testing.assert_close(ours(x, index), theirs(x, index), equal_nan=True)


def test_a_learnable_alpha(x):
    for name in ("APPNP", "SSGConv", "GCN2Conv"):
        ours, theirs = pair(name)
        ours.alpha = theirs.alpha = torch.nn.Parameter(torch.tensor(0.3, dtype=torch.float64))
        check_same(ours, theirs, x, edges())


def test_a_rectangular_adjacency(x):
    ours, theirs = pair("GCNConv", normalize=False)
    matrix = torch.rand(5, N, dtype=torch.float64).round()
    index = EdgeIndex(matrix.T.nonzero().T.contiguous(), sparse_size=(N, 5))
    for adjacency in (matrix.to_sparse_csr(), index):
        assert_close(ours(x, adjacency), theirs(x, adjacency))


def csr(index, dtype=torch.float64):
    return in_format("csr", index, None)[0].to(dtype)


ODD_INPUTS = {
    "CSR features": lambda x, index: (x.relu().to_sparse_csr(), csr(index)),
    "integer features": lambda x, index: (x.mul(9).long(), index),
    "complex features": lambda x, index: (x * 1j, index),
    "complex weights": lambda x, index: (x, index, index[0] * 1j),
    "a complex matrix": lambda x, index: (x * 1j, csr(index, torch.complex128)),
    "a scalar weight": lambda x, index: (x, index, torch.tensor(2.0)),
    "one weight": lambda x, index: (x, index, torch.tensor([2.0])),
    "a row of weights": lambda x, index: (x, index, torch.rand(1, index.shape[1])),
}


@pytest.mark.parametrize("kind", ODD_INPUTS)
def test_odd_dtypes_layouts_and_shapes(kind, x):
    arguments, layers = ODD_INPUTS[kind](x, edges()), pair("LGConv", normalize=False)
    torch.testing.assert_close(*(layer(*arguments).to_dense() for layer in layers))


@pytest.mark.parametrize("kind", ["CSR features", "complex weights", "a scalar weight"])
@pytest.mark.parametrize("width", [2, 9])
def test_odd_inputs_to_gcnconv(kind, width, x):
    layers = pair("GCNConv", out_channels=width, normalize=False)
    torch.testing.assert_close(*(layer(*ODD_INPUTS[kind](x, edges())) for layer in layers))


@each_layer
def test_a_global_hook_sees_the_modules_that_it_sees_in_pyg(name, x):
    ours, theirs = pair(name, **({"out_channels": 9} if "out_channels" in BASIC[name] else {}))
    graph, seen = gf.Graph(edges(), num_nodes=N), []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: seen.append(type(module).__name__)
    ):
        assert_close(call(ours, x, edges()), expected := call(theirs, x, edges()))
        assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
        assert_close(call(ours, x, graph), expected)


def test_what_pyg_refuses_is_refused(x):
    with pytest.raises(ValueError, match=r"LGConv got a pair .* LGConv\(normalize=False\)"):
        fused.LGConv()((x, x), edges())
    with pytest.raises(ValueError, match="bipartite"):
        fused.GCNConv(D, 2)((x, x), edges())
    with pytest.raises(ValueError, match="target_to_source"):
        fused.LGConv(flow="target_to_source")(x, torch.eye(N).to_sparse_csr())


@pytest.mark.parametrize("options", [{"aggr": "max"}, {"flow": "target_to_source"}], ids=str)
def test_a_graph_is_refused_where_it_cannot_serve(options, x):
    with pytest.raises(
        ValueError, match=f"because {next(iter(options))} is .* pass the edge_index"
    ):
        fused.LGConv(**options)(x, gf.Graph(edges(), num_nodes=N))


@pytest.mark.parametrize("name", ["GraphConv", "TAGConv", "MixHopConv", "ChebConv"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -50.0])
def test_bad_weights_spoil_the_rows_that_they_spoil_in_pyg(name, value, x):
    index = edges()
    weight = torch.ones(index.shape[1], dtype=torch.float64).index_fill(0, torch.tensor(3), value)
    for form in ["edge_index"] if name == "ChebConv" else ["edge_index", "csr"]:
        outs = [layer(x, *in_format(form, index, weight)) for layer in pair(name)]
        torch.testing.assert_close(*(out.where(out.isfinite(), 0) for out in outs))


@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv", "TAGConv", "MixHopConv", "ChebConv"])
def test_hooks_on_the_linear_maps_keep_what_they_saw_in_pyg(name, x):
    layers, seen = pair(name), ([], [])
    for layer, kept in zip(layers, seen, strict=True):
        maps = [module for module in layer.modules() if isinstance(module, pyg.Linear)]
        for lin in (maps[0], *maps[2:]):
            lin.register_forward_hook(lambda _, inputs, out, kept=kept: kept.append((inputs, out)))
    check_same(*layers, x, edges())
    torch.testing.assert_close(*seen)


def test_narrow_ids_work_where_pyg_widens_them():
    x, index, layer = torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]]), gf.pyg.GCNConv(4, 8)
    torch.testing.assert_close(layer(x, index.short()), layer(x, index))
