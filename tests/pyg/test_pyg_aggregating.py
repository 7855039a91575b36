"""SAGEConv, GraphConv and GINConv against PyG's, on square and bipartite graphs."""

import copy
import itertools

import pytest
import torch
import torch_geometric.nn as pyg
from pyg_cases import AGGREGATING, FORMATS, D, N, check_calls, check_same, edges, pair
from torch.utils import checkpoint
from torch_geometric import EdgeIndex

import graphfuse as gf
import graphfuse.pyg as fused
from support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:Converting sparse tensor")
each_layer = pytest.mark.parametrize("name", AGGREGATING)

T, BOTH = 7, (True, False)
OPTIONS = {
    "SAGEConv": {"out_channels": (3, 9), "normalize": BOTH, "root_weight": BOTH, "bias": BOTH},
    "GraphConv": {"out_channels": (3, 9), "bias": BOTH},
    "GINConv": {"train_eps": BOTH},
}


def sample(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def block():
    """Distinct edges into the first T nodes, of which the last has none."""
    index = edges().unique(dim=1)
    return index[:, index[1] < T - 1]


@each_layer
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min"])
def test_every_option_in_every_format(name, form, aggr, iterations):
    index = edges()
    for weight, *values in itertools.product(
        (None, sample(index.shape[1]).detach()), *OPTIONS[name].values()
    ):
        options = dict(zip(OPTIONS[name], values, strict=True))
        check_same(*pair(name, aggr=aggr, **options), sample(N, D), index, weight, form)
        narrows = options.get("out_channels") == 3 and aggr in ("sum", "mean")
        assert iterations.pop() == (3 if narrows else D)


@each_layer
@pytest.mark.parametrize("form", ["edge_index", "EdgeIndex", "csr", "csc", "Graph"])
@pytest.mark.parametrize("has_targets", BOTH)
def test_bipartite(name, form, has_targets, iterations):
    width = D if name == "GINConv" else 5
    ours, theirs = pair(name, **({} if name == "GINConv" else {"in_channels": (D, width)}))
    index, source, target = block(), sample(N, D), sample(T, width)
    matrix = torch.sparse_coo_tensor(index.flip(0), torch.ones(index.shape[1]).double(), (T, N))
    adjacency = {
        "edge_index": index,
        "EdgeIndex": EdgeIndex(index, sparse_size=(N, T)).sort_by("col")[0],
        "csr": matrix.to_sparse_csr(),
        "csc": matrix.to_sparse_csc(),
        "Graph": gf.Graph(index, num_nodes=(N, T)),
    }[form]
    x, size = (source, target if has_targets else None), None if has_targets else (N, T)

    def run(layer):
        if layer is theirs:
            return layer(x, index, size=size)
        return layer(x, adjacency, size=size if form == "edge_index" else None)

    check_calls(ours, theirs, run, [source, target])
    assert len(iterations) == 1


@each_layer
def test_the_number_of_targets_follows_pygs_rules(name):
    (ours, theirs), x = pair(name), sample(N, D)
    for size in (None, (None, T), (N, None)):
        assert_close(ours((x, None), block(), size=size), theirs((x, None), block(), size=size))
    for size in ((N, T + 1), (N + 1, T)):
        with pytest.raises(ValueError, match="Encountered tensor with size"):
            ours((x, x[:T]), block(), size=size)


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_duplicate_entries_are_one_edge_and_a_stored_zero_is_one_too(aggr):
    index = torch.tensor([[0, 0, 0, 0], [1, 1, 2, 0]])
    matrix = torch.sparse_coo_tensor(index, torch.tensor([1.0, 2, 1, 0]).double(), (3, 3))
    x = sample(3, D)
    for adjacency in (matrix, matrix.to_sparse_csr()):
        check_calls(*pair("SAGEConv", aggr=aggr), lambda m, a=adjacency: m(x, a), [x])


@pytest.mark.parametrize(
    "options",
    [{"project": True}, {"aggr": ["mean", "max"]}, {"aggr": pyg.MeanAggregation()}],
    ids=str,
)
@pytest.mark.parametrize("form", ["edge_index", "csr"])
def test_other_options_of_sageconv(options, form):
    index = edges()
    weight = sample(index.shape[1]).detach()
    check_same(*pair("SAGEConv", **options), sample(N, D), index, weight, form)


def test_many_sources_for_few_targets_are_not_projected_first(iterations):
    layer, index = fused.SAGEConv(64, 48), torch.stack([torch.arange(N), torch.arange(N) % 2])
    layer((torch.ones(N, 64), torch.ones(2, 64)), index)
    layer(torch.ones(N, 64), index)
    assert iterations == [64, 48]


@pytest.mark.parametrize("first", BOTH)
def test_a_lazy_model_before_and_after_to_hetero(first, iterations):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.sage, self.conv = pyg.SAGEConv((-1, -1), 8), pyg.GraphConv((-1, -1), 5)
            self.gin = pyg.GINConv(pyg.Linear(5, 3))

        def forward(self, x, edge_index):
            return self.gin(self.conv(self.sage(x, edge_index).tanh(), edge_index), edge_index)

    x = {"user": torch.randn(N, D), "item": torch.randn(T, 3)}
    index = {("user", "buys", "item"): block(), ("item", "sold", "user"): block().flip(0)}
    metadata = list(x), list(index)
    theirs = pyg.to_hetero(Model(), metadata)
    ours = pyg.to_hetero(gf.accelerate(Model()), metadata) if first else copy.deepcopy(theirs)
    outs = gf.accelerate(ours)(x, index), ours(x, index)
    theirs.load_state_dict(ours.state_dict())
    assert len(iterations) == 12
    for out, (kind, expected) in itertools.product(outs, theirs(x, index).items()):
        assert_close(out[kind], expected)


@each_layer
@pytest.mark.skipif(torch.__version__ < "2.5", reason="needs selective checkpointing")
def test_selective_checkpointing_may_keep_any_product(name):
    x, kept = sample(N, D), [torch.ops.aten.addmm.default, torch.ops.graphfuse.spmm.default]

    def run(layer):
        contexts = lambda: checkpoint.create_selective_checkpoint_contexts(kept)  # noqa: E731
        return checkpoint.checkpoint(
            lambda x: layer(x, edges()).sin(), x, use_reentrant=False, context_fn=contexts
        )

    check_calls(*pair(name, **({} if name == "GINConv" else {"out_channels": 9})), run, [x])


@each_layer
def test_an_empty_batch(name):
    x = sample(0, N, D)
    check_calls(*pair(name), lambda layer: layer(x, edges()), [x])


@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv"])
def test_a_nan_in_a_source_that_no_edge_reads_reaches_no_gradient(name):
    source = torch.cat([sample(N, D).detach(), torch.full((1, D), torch.nan)])
    layers, target = pair(name, out_channels=2), sample(N, D)
    check_calls(*layers, lambda layer: layer((source, target), edges()), [target])
