import copy
import logging
import sys

import pytest
import torch
import torch_geometric.nn as pyg
from pyg_cases import D, N, edges
from torch.nn.functional import cross_entropy

import graphfuse as gf
import graphfuse.pyg as fused
from support import assert_close


class EveryLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = pyg.SGConv(D, 8, K=2, cached=True)
        self.deep = pyg.GCN2Conv(8, 0.1, theta=0.5, layer=1)
        self.rest = pyg.Sequential(
            "x, edge_index",
            [
                (pyg.GCNConv(8, 12), "x, edge_index -> x"),
                torch.nn.ReLU(),
                torch.nn.Dropout(0.2),
                (pyg.GATConv(12, 12), "x, edge_index -> x"),
                (pyg.LGConv(), "x, edge_index -> x"),
                (pyg.SSGConv(12, 3, 0.1, K=2), "x, edge_index -> x"),
                (pyg.APPNP(4, 0.1), "x, edge_index -> x"),
            ],
        )

    def forward(self, x, edge_index):
        x = self.first(x, edge_index)
        return self.rest(self.deep(x.relu(), x, edge_index), edge_index)


def fused_layers(model):
    return [m for m in model.modules() if type(m).__module__ == "graphfuse.pyg"]


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (EveryLayer, 7),
        (lambda: pyg.GAT(D, 16, 2, 3, heads=4), 2),
        (lambda: pyg.GAT(D, 16, 2, 3, heads=4, v2=True), 2),
        (lambda: pyg.GCN(D, 16, 3, 3, dropout=0.5), 3),
        (lambda: pyg.GraphSAGE(D, 16, 3, 3), 3),
        (lambda: pyg.GIN(D, 16, 2, 3), 2),
    ],
)
def test_training_goes_on_with_the_same_optimiser_and_the_same_losses(build, count):
    x, index = torch.randn(N, D).double(), edges()
    labels = pyg.APPNP(3, 0.0)(x, index)[:, :3].argmax(1)

    def train(swap_at):
        torch.manual_seed(1)
        model = build().double()
        optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.02), []
        for step in range(25):
            if step == swap_at:
                assert gf.accelerate(model) is model
                assert len(fused_layers(model)) == count
            optimizer.zero_grad()
            losses.append(cross_entropy(model(x, index), labels))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses)

    expected = train(swap_at=None)
    assert expected[-1] < 0.95 * expected[0]
    for swap_at in (0, 5):
        torch.testing.assert_close(train(swap_at), expected, rtol=1e-9, atol=0)


def test_parameters_hooks_and_mode_stay_and_nothing_else_changes():
    model = EveryLayer().eval()
    other, calls = copy.deepcopy(model), []
    model.deep.register_forward_hook(lambda *_: calls.append(1))
    parameters, members = dict(model.named_parameters()), dict(vars(pyg.GCNConv))
    gf.accelerate(model)(torch.randn(N, D), edges())
    assert list(model.state_dict()) == list(other.state_dict())
    assert all(parameters[name] is now for name, now in model.named_parameters())
    assert calls == [1]
    assert not any(module.training for module in model.modules())
    assert dict(vars(pyg.GCNConv)) == members
    assert not fused_layers(other)
    assert not fused_layers(EveryLayer())


def test_a_bare_layer_is_swapped_and_forgets_pygs_cache():
    layer, x = pyg.GCNConv(D, 3, cached=True), torch.randn(N, D)
    fresh = copy.deepcopy(layer)
    layer(x, edges())
    assert type(gf.accelerate(layer)) is fused.GCNConv
    assert layer._cached_edge_index is None
    assert_close(layer(x, edges(1)), fresh(x, edges(1)))


def test_the_log_names_the_fixes_that_can_change_a_result(caplog):
    layers = {
        "plain": pyg.GCNConv(D, 3),
        "dropping": pyg.APPNP(2, 0.1, dropout=0.5),
        "caching": pyg.SGConv(D, 3, cached=True),
        "other": pyg.AGNNConv(),
    }
    with caplog.at_level(logging.INFO, "graphfuse"):
        model = gf.accelerate(torch.nn.ModuleDict(layers))
    assert fused_layers(model) == [model.plain, model.dropping, model.caching]
    assert [record.levelno for record in caplog.records] == [logging.INFO] * 2
    assert "dropping now differs from PyG: edge dropout" in caplog.text
    assert "caching now differs from PyG: cached=True notices when x or the graph" in caplog.text


def test_a_model_without_graph_layers_gets_a_warning(caplog):
    gf.accelerate(pyg.MLP([D, 4, 2]))
    assert "no MessagePassing layer in MLP" in caplog.text
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        gf.accelerate(pyg.GCN)


@pytest.mark.parametrize("first", [True, False])
def test_before_and_after_to_hetero(first):
    kinds = [("paper", "cites", "paper"), ("paper", "extends", "paper")]
    model = pyg.GCN(D, 8, 2)
    theirs = pyg.to_hetero(model, (["paper"], kinds))
    if first:
        ours = pyg.to_hetero(gf.accelerate(copy.deepcopy(model)), (["paper"], kinds))
    else:
        ours = gf.accelerate(pyg.to_hetero(model, (["paper"], kinds)))
    ours.load_state_dict(theirs.state_dict())
    assert len(fused_layers(ours)) == 4
    inputs = {"paper": torch.randn(N, D)}, {kind: edges(i) for i, kind in enumerate(kinds)}
    assert_close(ours(*inputs)["paper"], theirs(*inputs)["paper"])


def test_an_accelerated_model_compiles_and_exports():
    torch.compiler.reset()
    theirs = pyg.GCN(D, 8, 2, 3)
    ours, x = gf.accelerate(copy.deepcopy(theirs)), torch.randn(N, D)
    index = edges()
    exported = torch.export.export(ours, (x, index)).module()
    for model in (torch.compile(ours, fullgraph=True, backend="aot_eager"), exported):
        assert_close(model(x, index.flip(0)), theirs(x, index.flip(0)))


def test_after_fully_shard(iterations, one_rank):
    fsdp, distributed = pytest.importorskip("torch.distributed.fsdp"), torch.distributed
    if not hasattr(fsdp, "fully_shard"):
        pytest.skip("needs torch 2.6")
    theirs, x = pyg.GCN(D, 8, 2, 3), torch.randn(N, D)
    ours = copy.deepcopy(theirs)
    mesh = distributed.device_mesh.init_device_mesh("cpu", (1,))
    for module in (*ours.convs, ours):
        fsdp.fully_shard(module, mesh=mesh)
    outs = [model(x, edges()) for model in (gf.accelerate(ours), theirs)]
    sum(out.square().sum() for out in outs).backward()
    assert len(iterations) == 2
    assert_close(*outs)
    for sharded, whole in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(sharded.grad.full_tensor(), whole.grad)


def test_dropout_is_swapped_only_when_asked_for():
    class Always(torch.nn.Dropout):
        pass

    model = torch.nn.ModuleList([pyg.GCN(4, 8, 2, dropout=0.25), Always()])
    x, edges = torch.randn(30, 4), torch.randint(30, (2, 90))
    before, keys = model[0].eval()(x, edges), list(model.state_dict())
    assert type(gf.accelerate(model)[0].dropout) is torch.nn.Dropout
    gf.accelerate(model, dropout=True)
    assert repr(model[0].dropout) == "FusedDropout(p=0.25, inplace=False)"
    assert type(model[1]) is Always
    assert list(model.state_dict()) == keys
    torch.testing.assert_close(model[0](x, edges), before)
    assert not torch.allclose(model[0].train()(x, edges), before)
    with pytest.raises(TypeError, match="True or False"):
        gf.accelerate(model, dropout=0.5)


def test_dropout_is_swapped_without_pyg(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch_geometric")
    assert type(gf.accelerate(torch.nn.Dropout(), dropout=True)) is gf.FusedDropout
    assert "torch_geometric" not in sys.modules
