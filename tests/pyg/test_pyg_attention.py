"""GATConv, GATv2Conv and TransformerConv against PyG's."""

import copy
import itertools

import pytest
import torch
import torch_geometric.nn as pyg
from pyg_cases import ATTENDING, FORMATS, D, N, check_calls, edges, in_format, pair
from torch.utils import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.explain import AttentionExplainer, Explainer

import graphfuse as gf
import graphfuse.pyg as fused
from support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:Converting sparse tensor")

F, BOTH = 3, (True, False)
_GAT = {"concat": BOTH, "add_self_loops": BOTH, "residual": BOTH}
OPTIONS = {
    "GATConv": _GAT | {"in_channels": (D, (D, D)), "negative_slope": (0.4,)},
    "GATv2Conv": _GAT | {"share_weights": BOTH, "bias": (False,)},
    "TransformerConv": {"concat": BOTH, "beta": BOTH, "root_weight": BOTH},
}
each_layer = pytest.mark.parametrize("name", ATTENDING)
each_gat = pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])


def sample(*shape):
    return torch.randn(shape or (N, D), dtype=torch.float64, requires_grad=True)


def shuffled_edges():
    """With loops among the other edges, at both ends, and twice on one node."""
    index, loops = edges(), torch.tensor([[4, 4], [4, 4]])
    return torch.cat([loops, index[:, torch.randperm(index.shape[1])], loops[:, :1] + 3], 1)


def check(layers, x, index, attr=None, **keywords):
    """The output, the returned edges and weights, and the gradients that both give."""
    given = [*(x if isinstance(x, tuple) else [x]), attr, getattr(layers[0], "fill_value", None)]
    leaves = [t for t in given if isinstance(t, torch.Tensor) and t.requires_grad]
    returned = []

    def with_weights(layer):
        out, (pairs, weights) = layer(x, index, attr, return_attention_weights=True, **keywords)
        returned.append(pairs)
        return torch.cat([out.flatten(), weights.flatten()])

    check_calls(*layers, lambda layer: layer(x, index, attr, **keywords), leaves)
    check_calls(*layers, with_weights, leaves)
    assert (type(returned[0]), returned[0].dtype) == (type(returned[1]), returned[1].dtype)
    assert torch.equal(*returned)


@each_layer
@pytest.mark.parametrize("edge_dim", [None, F])
def test_every_option(name, edge_dim, iterations):
    index = shuffled_edges()
    attr = edge_dim and sample(index.shape[1], F)
    for values in itertools.product(*OPTIONS[name].values()):
        iterations.clear()
        options = dict(zip(OPTIONS[name], values, strict=True))
        check(pair(name, edge_dim=edge_dim, **options), sample(), index, attr)
        assert len(iterations) == 2


@each_gat
@pytest.mark.parametrize(
    "fill", ["mean", "add", "max", "min", "mul", 0.5, None, "tensor", "learnt"]
)
@pytest.mark.parametrize("shape", [(F,), ()])
def test_fill_value(name, fill, shape, iterations):
    if fill in ("tensor", "learnt"):
        fill = torch.randn(shape, dtype=torch.float64, requires_grad=fill == "learnt")
    index, layers = shuffled_edges(), pair(name, edge_dim=F if shape else 1)
    for layer in layers:
        layer.fill_value = fill
    attr = sample(index.shape[1], *shape)
    for given in (attr, attr.detach()):
        check(layers, sample(), index, given)
    assert len(iterations) == 4


@each_layer
@pytest.mark.parametrize("num_targets", [7, N + 4])
def test_bipartite(name, num_targets, iterations):
    index = shuffled_edges()
    index = index[:, index[1] < num_targets]
    layers, attr = pair(name, in_channels=(D, 2), edge_dim=F), sample(index.shape[1], F)
    x = sample(), sample(num_targets, 2)
    check(layers, x, index, attr)
    # Not against PyG on int32 ids, where torch 2.13 gives its TransformerConv a wrong gradient.
    ids = {layers[0]: index.int(), layers[1]: index}
    check_calls(*layers, lambda layer: layer(x, ids[layer], attr.detach()), x)
    check(layers, x, EdgeIndex(index, sparse_size=(N, num_targets)), attr)
    assert len(iterations) == 5


@each_gat
def test_a_mean_fill_serves_targets_without_a_loop_where_pyg_fails(name):
    ours, theirs = pair(name, edge_dim=1)
    x, index, attr = (sample(2, D), sample(3, D)), torch.tensor([[0, 1], [1, 2]]), sample(2, 1)
    theirs.fill_value = torch.cat([attr.new_zeros(1, 1), attr[:1]])
    for given in (attr, attr.detach()):
        assert_close(ours(x, index, given), theirs(x, index, attr))


@pytest.mark.parametrize("size", [None, (N, 7), (N, N + 4)])
@pytest.mark.parametrize("loops", BOTH)
def test_gatconv_without_target_features(size, loops, iterations):
    index = shuffled_edges()
    index, layers = index[:, index[1] < 7], pair("GATConv", add_self_loops=loops, residual=True)
    check(layers, (sample(), None), index, size=size)
    assert len(iterations) == 2


def test_a_size_that_contradicts_a_graph_is_refused():
    layer, x, graph = pair("GATConv")[0], (sample(), None), gf.Graph(edges(), num_nodes=(N, N + 2))
    assert len(layer(x, graph)) == N + 2
    with pytest.raises(ValueError, match=f"is 7, but the graph has {N + 2} targets"):
        layer(x, graph, size=(N, 7))


@each_layer
def test_flow_from_target_to_source(name, iterations):
    index = shuffled_edges()
    layers = pair(name, in_channels=(D, D), edge_dim=F, flow="target_to_source")
    check(layers, sample(), index, sample(index.shape[1], F))
    check(layers, (sample(), sample()), index, sample(index.shape[1], F))
    assert len(iterations) == 2


@each_layer
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("loops", BOTH)
@pytest.mark.filterwarnings("error:attention")
def test_every_format(name, form, loops, iterations):
    layers, x, index = pair(name), sample(), edges()
    if name != "TransformerConv":
        layers[0].add_self_loops = layers[1].add_self_loops = loops
    graph = in_format(form, index, torch.rand(index.shape[1], dtype=torch.float64))[0]
    check_calls(*layers, lambda layer: layer(x, graph), [x])
    assert iterations
    results = [layer(x, graph, return_attention_weights=True)[1] for layer in layers]
    assert_close(*(r.storage.value() if form == "SparseTensor" else r[1] for r in results))


@pytest.mark.parametrize("loops", BOTH)
def test_duplicates_in_a_torch_matrix_merge_only_with_loops(loops, iterations):
    matrix = torch.sparse_csr_tensor([0, 4, 4, 5], [1, 2, 1, 0, 0], torch.ones(5), (3, 3))
    x = sample(3, D)
    check_calls(*pair("GATConv", add_self_loops=loops), lambda layer: layer(x, matrix), [x])
    assert iterations


@pytest.mark.parametrize("form", ["csr", "SparseTensor"])
def test_edge_features_beside_or_in_a_matrix(form):
    index = edges().unique(dim=1)
    layers, x, attr = pair("TransformerConv", edge_dim=1), sample(), sample(index.shape[1], 1)
    (beside,) = in_format(form, index, None)
    check_calls(*layers, lambda layer: layer(x, beside, attr), [x, attr])
    if form == "SparseTensor":
        (within,), layers = in_format(form, index, attr.detach()), pair("GATv2Conv", edge_dim=1)
        layers[0].add_self_loops = layers[1].add_self_loops = False
        check_calls(*layers, lambda layer: layer(x, within), [x])


@each_layer
def test_a_graph_stands_for_the_edge_index(name):
    ours, theirs = pair(name, edge_dim=F)
    x, index = (sample(), sample(N + 2, D)), shuffled_edges()
    graph, attr = gf.Graph(index, num_nodes=(N, N + 2)), sample(index.shape[1], F)
    torch.testing.assert_close(
        ours(x, graph, attr, return_attention_weights=True),
        theirs(x, index, attr, return_attention_weights=True),
    )
    with pytest.raises(ValueError, match=rf"edge_attr has 5 rows, but there are {len(attr)} edges"):
        ours(x, graph, attr[:5])


def test_a_graph_of_a_scipy_matrix_has_no_edge_for_a_stored_zero():
    (ours, theirs), x, index = pair("GATConv"), sample(), edges().unique(dim=1)
    is_edge = torch.arange(index.shape[1]) % 3 > 0
    entries = is_edge.double().numpy(), index.flip(0).numpy()
    graph = gf.Graph(pytest.importorskip("scipy.sparse").coo_matrix(entries, shape=(N, N)))
    assert_close(ours(x, graph), theirs(x, index[:, is_edge]))


@each_layer
def test_return_attention_weights_false_means_what_it_does_in_pyg(name):
    x, index = sample(), edges()
    torch.testing.assert_close(*(m(x, index, return_attention_weights=False) for m in pair(name)))


def test_no_edges_with_attributes_made_from_an_empty_list():
    layers, x = pair("GATConv", edge_dim=F, add_self_loops=False), sample()
    assert_close(*(layer(x, edges()[:, :0], x.new_tensor([])) for layer in layers))


def test_edge_attr_without_edge_dim():
    x, index = sample(), edges()
    check(pair("GATConv"), x, index, sample(index.shape[1], F))  # ignored
    check(pair("TransformerConv"), x, index, sample(index.shape[1], 1, 1))  # added to the values
    with pytest.raises(AssertionError):
        pair("GATv2Conv")[0](x, index, sample(index.shape[1], F))


@each_layer
def test_dropout_and_the_weights_that_are_returned(name):
    ours, _ = pair(name, dropout=0.5, concat=True, bias=False)
    x, index = sample(), edges()
    plain, (_, whole) = ours.eval()(x, index, return_attention_weights=True)
    out, (pairs, weights) = ours.train()(x, index, return_attention_weights=True)
    assert not torch.allclose(out, plain)
    if name == "TransformerConv":
        assert_close(weights, whole)
        return
    assert 0.3 < (weights == 0).double().mean() < 0.7
    assert_close(weights, 2 * whole * (weights != 0))
    value = (ours.lin if name == "GATConv" else ours.lin_l)(x).view(N, ours.heads, -1)
    assert_close(out, gf.reference.spmm(pairs, value, edge_weight=weights).flatten(1))


@each_layer
def test_lazy_widths(name, iterations):
    ours = getattr(fused, name)((-1, -1), 2, 2, edge_dim=-1).double()
    arguments = (sample(), sample(N, 2)), edges(), sample(edges().shape[1], F)
    out = ours(*arguments)
    theirs = getattr(pyg, name)((D, 2), 2, 2, edge_dim=F).double()
    theirs.load_state_dict(ours.state_dict())
    assert_close(out, theirs(*arguments))
    assert iterations


@each_layer
def test_a_hook_on_lin_edge_sees_and_changes_what_it_does_in_pyg(name):
    layers, index, seen = pair(name, edge_dim=F), shuffled_edges(), ([], [])
    for layer, kept in zip(layers, seen, strict=True):
        layer.lin_edge.register_forward_hook(lambda _, i, out, k=kept: k.append(i) or out.tanh())
    check(layers, sample(), index, sample(index.shape[1], F))
    torch.testing.assert_close(*seen)


@each_gat
def test_hooks_and_overrides_of_edge_update_are_honoured(name):
    ours, theirs = pair(name)
    x, index = sample(), edges()
    theirs.register_edge_update_forward_hook(lambda _, inputs, out: out.square())
    with ours.register_edge_update_forward_hook(lambda _, inputs, out: out.square()):
        check((ours, theirs), x, index)

    class Uniform(type(ours)):
        def edge_update(self, index):
            return torch.ones(len(index), self.heads, dtype=torch.float64)

    mine = Uniform(D, 2, 2).double()
    weights = mine(x, index, return_attention_weights=True)[1][1]
    assert torch.equal(weights, torch.ones_like(weights))


def test_the_attention_explainer_after_accelerate():
    model, x = pyg.GAT(D, 8, 2, 3, heads=2), torch.randn(N, D)
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    masks = [
        Explainer(one, AttentionExplainer(), "model", config, edge_mask_type="object")(x, edges())
        for one in (gf.accelerate(copy.deepcopy(model)), model)
    ]
    assert_close(*(explanation.edge_mask for explanation in masks))


@pytest.mark.parametrize("wrapper", ["to_hetero", "HeteroConv"])
def test_heterogeneous_models(wrapper, iterations):
    kinds = [("a", "to", "b"), ("b", "to", "a")]
    x = {"a": torch.randn(N, D), "b": torch.randn(N + 3, 2)}
    index = {kind: edges(seed) for seed, kind in enumerate(kinds)}
    if wrapper == "to_hetero":
        theirs = pyg.to_hetero(pyg.GAT((-1, -1), 4, 1, add_self_loops=False), (["a", "b"], kinds))
    else:
        layers = pyg.GATv2Conv((D, 2), 4, add_self_loops=False), pyg.TransformerConv((2, D), 4)
        theirs = pyg.HeteroConv(dict(zip(kinds, layers, strict=True)))
    expected = theirs(x, index)
    torch.testing.assert_close(gf.accelerate(theirs)(x, index), expected)
    assert len(iterations) == 2


@pytest.mark.slow
@each_layer
def test_compile_and_export_with_edge_features(name):
    if torch.__version__ < "2.11":
        pytest.skip("older versions call the op outside the program")
    torch.compiler.reset()
    (ours, theirs), x, index = pair(name, edge_dim=F), sample(), shuffled_edges()
    attr = sample(index.shape[1], F).detach()
    program = torch.export.export(ours, (x, index, attr))
    assert "graphfuse.attention" in str(program.graph)
    other = index.roll(1, 1).flip(0).index_fill(1, torch.tensor([9]), 1)  # with one more loop
    assert_close(program.module()(x, other, attr), theirs(x, other, attr))
    ours.compile(fullgraph=True, backend="aot_eager")
    check((ours, theirs), x, other, attr)


@each_layer
@pytest.mark.skipif(torch.__version__ < "2.5", reason="needs selective checkpointing")
def test_selective_checkpointing_of_the_first_call_on_a_graph(name):
    x, index = sample(), shuffled_edges()
    attr, kept = sample(index.shape[1], F).detach(), [torch.ops.aten.addmm.default]
    contexts = lambda: checkpoint.create_selective_checkpoint_contexts(kept)  # noqa: E731

    def run(layer):
        block = lambda x: layer(x, index, attr).sin()  # noqa: E731
        return checkpoint.checkpoint(block, x, use_reentrant=False, context_fn=contexts)

    check_calls(*pair(name, edge_dim=F), run, [x])


class Caller(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        _, (_, weights) = self.conv((x, x), edge_index, return_attention_weights=True)
        return self.conv(x, edge_index).relu(), weights


@each_layer
def test_a_model_scripts_where_pygs_does_and_stays_fused(name, iterations):
    (ours, theirs), x = map(Caller, pair(name)), sample()
    try:
        expected = torch.jit.script(theirs)(x, edges())
    except RuntimeError:
        assert name != "TransformerConv"
        pytest.skip("PyG 2.8 cannot script its own")
    with pytest.warns(UserWarning, match=f"{name} is PyG's and runs unfused"):
        torch.testing.assert_close(torch.jit.script(ours)(x, edges()), expected)
    assert not iterations
    torch.testing.assert_close(ours(x, edges()), expected)
    assert iterations


def test_a_large_gats_scores_come_from_its_input():
    theirs = pyg.GATConv(8, 16, heads=4).double()
    ours, x = gf.accelerate(copy.deepcopy(theirs)), torch.randn(4096, 8).double().requires_grad_()
    edge_index = torch.randint(len(x), (2, 9000))
    outs = [layer(x, edge_index) for layer in (ours, theirs)]
    grads = [
        torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()])
        for out, layer in zip(outs, (ours, theirs), strict=True)
    ]
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*grads)
