"""What could be done with a model can still be done once its layers are captured."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch_geometric.nn as pyg
from captured_cases import (
    AS_IT_WAS,
    FEATURES,
    FUSED,
    NODES,
    WIDTH,
    assert_same,
    check,
    inputs,
    listening,
)
from torch import nn
from torch.nn import functional
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn.models.rev_gnn import GroupAddRev
from torch_geometric.utils import spmm

import graphfuse as gf
import graphfuse.pyg as drop_ins


class Deeper(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.layers = nn.ModuleList(
            pyg.DeepGCNLayer(
                pyg.GENConv(WIDTH, WIDTH, learn_t=True, edge_dim=FEATURES, norm="layer"),
                nn.LayerNorm(WIDTH),
                nn.ReLU(inplace=True),
                ckpt_grad=checkpoints,
            )
            for _ in range(2)
        )

    def forward(self, x, edge_index, edge_attr):
        for layer in self.layers:
            x = layer(x, edge_index, edge_attr)
        return x


def usual(model, data):
    return model(data.x, data.index, data.attr)


def accelerated(model, **options):
    return gf.accelerate(copy.deepcopy(model.double()), **options)


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize(
    "copied", [lambda x: x, gf.accelerate, copy.copy, copy.deepcopy, through_a_file]
)
def test_a_copy_is_fused_too(copied, dropout):
    model = Deeper()
    ours = copied(accelerated(model, dropout=dropout))
    assert check(model, usual, ours=ours) == FUSED
    assert list(ours.state_dict()) == list(model.state_dict())
    assert repr(ours) == repr(model)
    assert isinstance(ours, Deeper)


@pytest.mark.slow
def test_a_pickle_opens_in_a_new_process():
    model, data = gf.accelerate(pyg.EdgeCNN(WIDTH, 8, 2).double(), dropout=True), inputs()
    program = """if True:
        import pickle, sys, torch
        model, x, edges, expected = pickle.load(sys.stdin.buffer)
        import graphfuse as gf
        with gf.use_backend("torch"):
            torch.testing.assert_close(model(x, edges), expected)
            assert "in chunks" in gf.summary(model, x, edges)
    """
    given = pickle.dumps((model, data.x, data.index, model(data.x, data.index).detach()))
    subprocess.run([sys.executable, "-c", program], input=given, check=True)


def test_no_other_layer_is_touched():
    model, members = Deeper(), dict(vars(pyg.GENConv))
    through_a_file(accelerated(model))
    assert check(model, usual, ours=model) == set()
    assert dict(vars(pyg.GENConv)) == members


def test_deepgcns_checkpoints():
    model = Deeper(checkpoints=True)
    assert check(model, usual, ours=accelerated(model)) == FUSED


def test_a_reversible_block():
    def call(model, data):
        return model(model(data.x + 0, data.index), data.index) + 0  # backward frees it

    model = GroupAddRev(pyg.GENConv(WIDTH // 2, WIDTH // 2, norm="layer"), num_groups=2)
    assert check(model, call, ours=accelerated(model)) == FUSED


@pytest.mark.parametrize("before", [True, False])
def test_an_explainer_masks_the_edges_and_then_the_layers_are_fused_again(before):
    model, data = Deeper().double(), inputs()

    def explained(model, data):
        set_masks(model, mask := nn.Parameter(data.weight.detach()), data.index)
        out = usual(model, data)
        clear_masks(model)
        return out, *torch.autograd.grad(out.sum(), mask, retain_graph=True)

    ours = copy.deepcopy(model)
    if before:
        explained(ours, data)
    assert check(model, explained, data, gf.accelerate(ours)) == set()
    assert check(model, usual, data, ours) == FUSED


def test_hooks_see_real_messages_for_as_long_as_they_are_there():
    model, seen = Deeper(), []
    ours = accelerated(model)
    handles = [
        layer.conv.register_message_forward_hook(lambda _, given, out: seen.append(type(out)))
        for layer in ours.layers
    ]
    assert check(model, usual, ours=ours) == AS_IT_WAS
    assert seen == [torch.Tensor] * 2
    for handle in handles:
        handle.remove()
    assert check(model, usual, ours=ours) == FUSED


def test_hooks_on_a_module_inside_a_message():
    def call(layer, data):
        seen, inner = [], layer.nn[0]
        with (
            inner.register_forward_hook(lambda _, given, out: seen.append(out)),
            inner.register_full_backward_hook(lambda _, grads, __: (3 * grads[0],)),
        ):
            return layer(data.x, data.index), seen[0].relu()

    check(pyg.EdgeConv(nn.Sequential(nn.Linear(2 * WIDTH, 4), nn.Tanh())), call)


@pytest.mark.parametrize("first", [True, False])
def test_to_hetero(first):
    kinds = [("a", "to", "b"), ("b", "to", "a"), ("a", "to", "a")]

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.ResGatedGraphConv(WIDTH, WIDTH)

        def forward(self, x, edge_index):
            return functional.dropout(self.conv(x, edge_index), 0.5, False)

    def call(model, data):
        edges = dict.fromkeys(kinds, data.index % 20)
        return model({"a": data.x, "b": data.x[:20].sin()}, edges)

    theirs = pyg.to_hetero(Net(), (["a", "b"], kinds)).double()
    if first:
        ours = pyg.to_hetero(accelerated(Net(), dropout=True), (["a", "b"], kinds))
        ours.load_state_dict(theirs.state_dict())
    else:
        ours = through_a_file(copy.deepcopy(accelerated(theirs, dropout=True)))
    assert check(theirs, call, ours=ours) == FUSED


def test_distributed_data_parallel(one_rank):
    model = Deeper()
    ours = nn.parallel.DistributedDataParallel(accelerated(model, dropout=True))
    for _ in range(2):
        assert check(model, usual, ours=ours) == FUSED


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("tool", ["compile", "compile in place", "export", "trace", "vmap"])
def test_compilers_and_transforms(tool, dropout):
    torch.compiler.reset()
    model, data = Deeper().double(), inputs()
    ours, given = accelerated(model, dropout=dropout), (data.x, data.index, data.attr)
    if tool == "compile":
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    elif tool == "compile in place":
        ours.compile(backend="eager")
    elif tool == "export":
        ours = torch.export.export(ours, given).module()
    elif tool == "trace":
        ours = torch.jit.trace(ours, given)
    else:
        batched = torch.func.vmap(ours, (0, None, None), randomness="same")
        ours = lambda x, *rest: batched(x[None], *rest)[0]  # noqa: E731
    given = data.x.cos(), data.index.flip(0), data.attr
    assert_same([ours(*given)], [model(*given)])


def test_torchscript():
    model, data = pyg.GINEConv(nn.Linear(WIDTH, WIDTH), edge_dim=FEATURES).double(), inputs()
    scripted = torch.jit.script(accelerated(model, dropout=True))
    assert_same([usual(scripted, data)], [usual(model, data)])


@pytest.mark.parametrize("base", [pyg.GCNConv, drop_ins.GCNConv])
def test_a_subclass_of_a_drop_in(base):
    class Mine(base):
        def message(self, x_j, edge_weight):
            return (edge_weight[:, None] * x_j).tanh()

    layer = Mine(WIDTH, WIDTH)
    hows = check(layer, lambda f, d: f(d.x, d.index, d.weight), ours=accelerated(layer))
    assert hows == FUSED


class Copying(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x, edge_weight=None)

    def message(self, x_j, edge_weight):
        return x_j if edge_weight is None else edge_weight[:, None] * x_j


class Multiplying(Copying):
    product = staticmethod(spmm)

    def message_and_aggregate(self, adj_t, x):
        return self.product(adj_t, x, self.aggr)


def on_a_matrix(kind, is_weighted=True, is_learnt=False):
    def call(layer, data):
        index = data.index.unique(dim=1)
        weight = data.weight[: index.shape[1]] if is_weighted else None
        weight = weight if is_learnt or weight is None else weight.detach()
        if kind == "SparseTensor":
            matrix = pytest.importorskip("torch_sparse").SparseTensor
            return layer(data.x, matrix.from_edge_index(index, weight, (NODES, NODES)))
        matrix = torch.sparse_coo_tensor(index, weight, (NODES, NODES)).coalesce()
        return layer(data.x, matrix if kind == "coo" else matrix.to_sparse_csr())

    return call


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
@pytest.mark.parametrize("aggr", ["sum", "mean"])
@pytest.mark.parametrize("kind", ["csr", "coo", "SparseTensor"])
@pytest.mark.parametrize("layer", [Copying, Multiplying])
def test_a_weighted_copy_takes_a_sparse_matrix(layer, kind, aggr):
    assert check(layer(aggr), on_a_matrix(kind)) == FUSED


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
@pytest.mark.parametrize("is_weighted", [True, False])
@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_torch_sparses_own_product(aggr, is_weighted):
    layer = Multiplying(aggr)
    layer.product = pytest.importorskip("torch_sparse").matmul
    assert check(layer, on_a_matrix("SparseTensor", is_weighted)) == FUSED


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
def test_other_products_are_left():
    assert check(Multiplying("max"), on_a_matrix("csr")) == AS_IT_WAS
    assert check(Multiplying("sum"), on_a_matrix("csr", is_learnt=True)) == AS_IT_WAS
    assert check(Copying("sum"), on_a_matrix("coo", is_learnt=True)) == FUSED


def test_a_small_graph_runs_as_it_was(monkeypatch):
    monkeypatch.undo()
    with listening() as hows:
        usual(accelerated(Deeper()), inputs())
    assert hows == AS_IT_WAS
