"""Each fused layer against the PyG layer of the same name."""

import copy
import inspect
import itertools
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from pyg_cases import (
    ATTENDING,
    BASIC,
    FORMATS,
    NORMALIZING,
    WITHOUT_ATTENTION,
    D,
    N,
    call,
    check_calls,
    check_same,
    edges,
    in_format,
    pair,
)

import graphfuse as gf
import graphfuse.pyg as fused
from graphfuse._graph import snapshots
from support import assert_close, random_edges

pytestmark = pytest.mark.filterwarnings("ignore:Converting sparse tensor")

BOTH = (True, False)
OPTIONS = {
    "APPNP": {
        "K": (0, 3),
        "alpha": (0.0, 0.2, 1.0),
        "add_self_loops": BOTH,
        "normalize": BOTH,
    },
    "GCNConv": {
        "out_channels": (4, 9),
        "improved": BOTH,
        "add_self_loops": (None, False),
        "normalize": BOTH,
        "bias": BOTH,
    },
    "GCN2Conv": {
        "alpha": (0.0, 0.2),
        "shared_weights": BOTH,
        "add_self_loops": BOTH,
        "normalize": BOTH,
    },
    "LGConv": {"normalize": BOTH},
    "SGConv": {"out_channels": (3, 9), "K": (0, 2), "add_self_loops": BOTH, "bias": BOTH},
    "SSGConv": {"out_channels": (3, 9), "K": (0, 3), "add_self_loops": BOTH, "bias": BOTH},
    "TAGConv": {"out_channels": (3, 9), "K": (1, 3), "normalize": BOTH, "bias": BOTH},
    "MixHopConv": {
        "out_channels": (1, 9),
        "powers": (None, [3, 1, 1]),
        "add_self_loops": BOTH,
        "bias": BOTH,
    },
}
CACHING = ["APPNP", "GCNConv", "GCN2Conv", "SGConv", "SSGConv"]

each_layer = pytest.mark.parametrize("name", BASIC)
each_normalizing = pytest.mark.parametrize("name", NORMALIZING)


def sample(*shape):
    return torch.randn(shape or (N, D), dtype=torch.float64)


def weights(index):
    return torch.rand(index.shape[1], dtype=torch.float64) + 0.1


@each_layer
def test_constructor_and_state_dict_are_pygs(name):
    ours, theirs = pair(name)
    assert isinstance(ours, type(theirs))
    assert inspect.signature(type(ours)) == inspect.signature(type(theirs))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert repr(ours) == repr(theirs)


@each_normalizing
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("weighted", BOTH)
def test_every_option_in_every_format(name, form, weighted, iterations):
    index = edges()
    weight = weights(index) if weighted else None
    for values in itertools.product(*OPTIONS[name].values()):
        iterations.clear()
        options = dict(zip(OPTIONS[name], values, strict=True))
        check_same(*pair(name, **options), sample(), index, weight, form)
        assert iterations


@each_layer
def test_each_back_end_in_float32_with_learnable_weights(name, device):
    index = edges(device=device)
    weight = weights(index).to(device, torch.float32).requires_grad_()
    check_same(*pair(name, torch.float32, device), sample().to(weight), index, weight)


@pytest.mark.parametrize("name", WITHOUT_ATTENTION)
@pytest.mark.parametrize("form", ["coo", "SparseTensor"])
def test_gradient_in_a_matrix(name, form):
    index = edges()
    weight = weights(index).requires_grad_()
    ours, _ = pair(name)
    x = sample()
    assert torch.autograd.gradcheck(
        lambda w: call(ours, x, *in_format(form, index, w)), weight, fast_mode=True
    )


@each_layer
@pytest.mark.parametrize(
    "options",
    [{"flow": "target_to_source"}, {"node_dim": 0}, {"aggr": "sum"}, {"decomposed_layers": 2}],
    ids=str,
)
def test_message_passing_options_that_stay_fused(name, options, iterations):
    if name in ATTENDING and "node_dim" in options:
        pytest.skip("PyG sets it itself")
    index = edges()
    ours, theirs = pair(name, **options)
    theirs.decomposed_layers = 1  # which changes no result, and which some of PyG's layers fail on
    check_same(ours, theirs, sample(), index, weights(index).requires_grad_())
    assert iterations


def test_gcn2conv_theta_and_a_longer_x_0():
    ours, theirs = pair("GCN2Conv", theta=0.5, layer=3)
    check_same(ours, theirs, sample(), edges())
    arguments = sample(), sample(N + 4, D), edges()
    assert_close(ours(*arguments), theirs(*arguments))


@each_layer
@pytest.mark.parametrize("weighted", BOTH)
def test_duplicate_loops_collapse_to_the_last(name, weighted):
    index = torch.cat([random_edges(N, 60), torch.tensor([[3, 3, 3], [3, 3, 3]])], 1)
    check_same(*pair(name), sample(), index, weights(index) if weighted else None)


@pytest.mark.parametrize("name", [name for name in WITHOUT_ATTENTION if name != "GCN2Conv"])
def test_leading_dimensions(name):
    check_same(*pair(name), sample(2, 3, N, D), edges())


@each_layer
@pytest.mark.parametrize("num_nodes", [0, 1, 4])
def test_no_edges(name, num_nodes):
    if (name, num_nodes) == ("ChebConv", 0):
        pytest.skip("PyG fails")
    check_same(*pair(name), sample(num_nodes, D), torch.zeros(2, 0, dtype=torch.int64))


@pytest.mark.parametrize("name", ["GCNConv", "SGConv"])
@pytest.mark.parametrize("width", [2, 9])
def test_lazy_width(name, width):
    ours = getattr(fused, name)(-1, width).double()
    x, index = sample(), edges()
    out = ours(x, index)
    theirs = getattr(pyg, name)(D, width).double()
    theirs.load_state_dict(ours.state_dict())
    assert_close(out, theirs(x, index))


def test_gcnconv_takes_sparse_features_and_a_column_of_weights():
    ours, theirs = pair("GCNConv", out_channels=9, normalize=False)
    index = edges()
    arguments = sample().relu().to_sparse(), index, weights(index)[:, None]
    assert_close(ours(*arguments), theirs(*arguments))


def test_hooks_on_the_linear_map_see_what_they_see_in_pyg():
    ours, _ = pair("GCNConv", out_channels=9)
    x, seen = sample(), []
    ours.lin.register_forward_hook(lambda _, inputs, out: seen.append(inputs[0]))
    ours(x, edges())
    assert len(seen) == 1
    assert seen[0] is x


@each_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weighted", BOTH)
def test_autocast_returns_pygs_dtype(name, dtype, weighted):
    ours, theirs = pair(name, torch.float32)
    x, index = sample().to(dtype), edges()
    weight = weights(index).float() if weighted else None
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (call(layer, x, index, weight) for layer in (ours, theirs))
    assert actual.dtype == expected.dtype
    exact = call(theirs.double(), x.double(), index, weight.double() if weighted else None)
    assert_close(actual, exact, torch.bfloat16)


def test_without_a_hop_the_weights_do_not_widen_the_result():
    index = edges()
    check_same(*pair("APPNP", K=0), sample().float(), index, weights(index))


def test_shapes_on_the_meta_device():
    layer = fused.GCNConv(D, 9).to("meta")
    assert layer(torch.empty(N, D, device="meta"), edges(device="meta")).shape == (N, 9)


@each_normalizing
@pytest.mark.filterwarnings("error:this .* was given a Graph")
def test_a_graph_brings_its_own_rule(name):
    ours, theirs = pair(name)
    x, index = sample(), edges()
    weight = weights(index)
    graph = gf.Graph(index, weight, num_nodes=N, self_loops=name not in ("LGConv", "TAGConv"))
    assert_close(call(ours, x, graph), call(theirs, x, index, weight))


@pytest.mark.parametrize("name", NORMALIZING)
@pytest.mark.parametrize("weighted", [False, True])
def test_a_graph_gives_the_result_of_its_edge_index(name, weighted):
    ours, theirs = pair(name, **{"improved": True} if name == "GCNConv" else {})
    index, x = torch.cat([edges(), torch.tensor([[2], [2]])], 1), sample()
    weight = torch.ones(index.shape[1], dtype=x.dtype) if weighted else None
    graph = gf.Graph(index, weight, num_nodes=N)
    assert_close(call(ours, x, graph), call(theirs, x, index, weight))


def test_float16_keeps_pygs_order_since_another_may_overflow():
    star = torch.stack([torch.arange(1, 301), torch.zeros(300, dtype=torch.int64)])
    widening, narrowing = fused.GCNConv(1, 8, normalize=False), fused.SGConv(2, 1, bias=False)
    torch.nn.init.constant_(widening.lin.weight, 0.25)
    assert_close(
        widening.half()(torch.full((301, 1), 255.0).half(), star)[0],
        torch.tensor([19125.0] * 8).half(),
    )
    torch.nn.init.constant_(narrowing.lin.weight, 2.0)
    x, both_ways = torch.tensor([[3e4, 3e4], [-3e4, -3e4]]).half(), torch.tensor([[0, 1], [1, 0]])
    assert narrowing.half()(x, both_ways).abs().max() < 1


def test_signed_weights_get_advice_that_the_layer_can_take():
    with pytest.raises(ValueError, match="signed weights use a layer with normalize=False"):
        fused.GCNConv(D, 2)(torch.ones(N, D), edges(), torch.full((edges().shape[1],), -2.0))


def test_layers_share_one_layout(monkeypatch):
    taken, take = [], snapshots.take_structure
    monkeypatch.setattr(snapshots, "take_structure", lambda *a: taken.append(1) or take(*a))
    x, index = sample(), edges()
    for name in [*BASIC, *BASIC]:
        call(pair(name)[0], x, index)
    assert len(taken) == 1


@each_layer
def test_copies_and_pickles_work_and_carry_no_cache(name):
    ours, _ = pair(name, **({"cached": True} if name in CACHING else {}))
    size = len(pickle.dumps(ours))
    x, index = sample(), edges()
    out = call(ours, x, index)
    assert len(pickle.dumps(ours)) == size
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(clone) is type(ours)
        assert torch.equal(call(clone, x, index), out)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in BASIC if name not in ("LGConv", "SSGConv")])
def test_fullgraph_compile_from_a_raw_edge_index(name):
    torch.compiler.reset()
    ours, theirs = pair(name, **({"cached": True} if name in CACHING else {}))
    theirs.cached = False
    ours.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    for seed in range(2):
        index = edges(seed)
        check_same(ours, theirs, sample(), index, weights(index).requires_grad_())


# PyG's three faults


@pytest.mark.parametrize("name", CACHING)
@pytest.mark.parametrize("aggr", ["add", "mean"])
def test_cached_is_never_stale(name, aggr):
    ours, theirs = pair(name, cached=True, aggr=aggr)
    theirs.cached = False
    x, index = sample(), edges()
    weight = weights(index)
    for change in (
        lambda: None,
        lambda: x.mul_(2),
        lambda: index.copy_(index.flip(0)),
        lambda: weight.add_(1),
    ):
        change()
        assert_close(call(ours, x, index, weight), call(theirs, x, index, weight))
    for arguments in ((x, index), (x, edges(1)), (sample(), index)):
        assert_close(call(ours, *arguments), call(theirs, *arguments))
    for _ in range(2):
        check_same(ours, theirs, x, index)


@pytest.mark.parametrize("name", ["SGConv", "SSGConv"])
@pytest.mark.parametrize("form", [*FORMATS, "Graph"])
def test_cached_reuses_its_result(name, form, iterations):
    ours, theirs = pair(name, cached=True)
    x, index = sample(), edges()
    weight = weights(index)
    given = in_format("edge_index" if form == "Graph" else form, index, weight)
    graph = (gf.Graph(*given, num_nodes=N),) if form == "Graph" else given
    with torch.inference_mode():
        ours(x, *graph)
    out = ours(x, *graph)
    out.sum().backward()
    assert len(iterations) == 1
    assert_close(out, theirs(x, *given))
    ours.K += 1
    ours(x, *graph)
    ours.reset_parameters()
    ours(x, *graph)
    assert len(iterations) == 3


def test_cached_reuses_its_result_for_equal_copies_and_only_for_those(iterations):
    ours, theirs = pair("SGConv", cached=True)
    theirs.cached = False
    buffer, pairs = sample().numpy(), edges().T.contiguous()
    for _ in range(5):
        ours(torch.from_numpy(buffer), pairs.t())
    assert len(iterations) == 1
    for edited in (buffer, pairs.numpy()):
        edited[-1, -1] += 1
        x = torch.from_numpy(buffer)
        assert_close(ours(x, pairs.t()), theirs(x, pairs.t()))


def test_cached_notices_features_that_were_learnt_in_between():
    ours, theirs = pair("SGConv", cached=True)
    x, index = sample(), edges()
    ours(x, index)
    ours(x.requires_grad_(), index).sum().backward()
    torch.optim.Adam([x], lr=0.1, fused=True).step()  # moves no version counter
    assert_close(ours(x.requires_grad_(False), index), theirs(x, index))


def test_cached_notices_an_edit_to_an_inference_tensor():
    ours, theirs = pair("SGConv", cached=True)
    with torch.inference_mode():
        x, index = sample(), edges()
        ours(x, index)
        assert_close(ours(x.add_(1), index), theirs(x, index))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("per_edge", BOTH)
def test_appnp_dropout_does_not_compound(form, per_edge):
    """Along a path, an entry of x survives K hops with probability (1 - p)^K."""
    layer = fused.APPNP(3, 0.0, dropout=0.5, normalize=False)
    if per_edge:
        layer.register_propagate_forward_hook(lambda *_: None)
    ring = torch.stack([torch.arange(N), torch.arange(N).roll(1)])
    graph, x = in_format(form, ring, None), torch.ones(N, 1, dtype=torch.float64)
    outs = torch.cat([layer(x, *graph) for _ in range(100)])
    assert set(outs.unique().tolist()) == {0.0, 8.0}  # compounding would give 64
    assert abs((outs != 0).double().mean() - 1 / 8) < 0.03
    assert torch.equal(layer.eval()(x, *graph), x)


@pytest.mark.parametrize("name", [*NORMALIZING, "GraphConv"])
@pytest.mark.parametrize("form", ["coo", "csr", "SparseTensor"])
def test_weights_beside_a_matrix_are_ignored_as_in_pyg(name, form):
    (ours, theirs), index = pair(name), edges()
    arguments = sample(), *in_format(form, index, None), weights(index)
    assert_close(call(ours, *arguments), call(theirs, *arguments))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("APPNP", "LGConv", "SGConv")),
        ("GINConv", {"aggr": "max", "nn": torch.nn.Linear(D, D)}),
        ("SAGEConv", {"aggr": "max", "root_weight": False, "out_channels": D}),
    ],
)
def test_the_input_may_take_the_result_in_place(name, options):
    def residual(layer):
        h = x + 0
        return h.add_(call(layer, h, index, weight))

    index, options = edges(), options | ({"out_channels": D} if name == "SGConv" else {})
    x = torch.randn(N, D, dtype=torch.float64, requires_grad=True)
    weight = torch.rand(index.shape[1], dtype=torch.float64, requires_grad=True)
    check_calls(*pair(name, **options), residual, [x, weight] if name in NORMALIZING else [x])


def test_a_scripted_layer_keeps_no_graph():
    (ours, theirs), x = pair("GCNConv", cached=True), torch.randn(N, D, dtype=torch.float64)
    with pytest.warns(UserWarning, match="runs unfused"):
        scripted = torch.jit.script(ours)
    scripted(x, edges())
    assert_close(scripted(x, edges(1)), theirs(x, edges(1)))
