import copy
import re

import pytest
import torch
import torch_geometric.nn as pyg
from captured_cases import FEATURES, WIDTH, inputs
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data

import graphfuse as gf


class DglLayer(nn.Identity):
    __module__ = "dgl.nn.pytorch.conv.graphconv"


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.gcn, self.idle = pyg.GCNConv(WIDTH, WIDTH), pyg.GCNConv(WIDTH, WIDTH)
        self.gine = pyg.GINEConv(pyg.MLP([WIDTH] * 3), edge_dim=FEATURES)
        self.edges = nn.ModuleList(
            pyg.EdgeConv(nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), last, nn.Linear(WIDTH, WIDTH)))
            for last in (nn.ReLU(), nn.BatchNorm1d(WIDTH))
        )
        self.drop, self.dgl = nn.Dropout(), DglLayer()

    def forward(self, x, edge_index, *, attr):
        assert torch.is_grad_enabled()
        x = self.gine.forward(self.gcn(functional.dropout(x), edge_index), edge_index, attr)
        for layer in self.edges:
            x = functional.dropout(layer(x, edge_index), 0.1, self.training)
        self.last = x = checkpoint(functional.dropout, self.dgl(self.drop(x)), use_reentrant=False)
        return x


def rows(model):
    data = inputs()
    table = gf.summary(model.double(), data.x, data.index, attr=data.attr)
    header, *lines = (re.split(r"\s{2,}", line) for line in table.splitlines())
    assert header == ["layer", "class", "ran", "why"]
    return {line[0]: line[1:] for line in lines}


def test_how_each_layer_ran(cpp):
    found = rows(gf.accelerate(Everything(), dropout=True))
    assert "native_batch_norm" in found["edges.1"].pop()
    assert found == {
        "gcn": ["GCNConv", "fused"],
        "idle": ["GCNConv", "never", "this forward does not call it"],
        "gine": ["GINEConv", "fused"],
        "edges.0": ["EdgeConv", "in chunks", "the kernels lack aten.addmm.default"],
        "edges.1": ["EdgeConv", "as it was"],
        "drop": ["FusedDropout", "fused"],
        "dgl": ["DglLayer", "as it was", "DGL's layers are left"],
        "(3 calls)": ["F.dropout", "fused"],
        "(1 call)": ["F.dropout", "as it was", "it is in a region that backward may run again"],
    }


def test_a_model_that_is_not_accelerated():
    found = rows(Everything())
    assert {row[1] for row in found.values()} == {"as it was", "never"}
    assert "`accelerate` has not changed" in found["gcn"][2]
    assert "dropout=True" in found["drop"][2]
    assert "dropout=True" in found["(4 calls)"][2]


def test_the_reasons_of_one_call(monkeypatch):
    model = gf.accelerate(Everything())
    model.gcn.register_message_forward_hook(lambda *_: None)
    assert rows(model)["gcn"][1:] == ["as it was", "it has message-passing hooks"]
    monkeypatch.undo()
    assert rows(model)["gine"][1:] == ["as it was", "the graph is too small to gain"]


def test_the_model_and_the_generator_stay_as_they_were():
    model, data = gf.accelerate(Everything().double(), dropout=True), inputs()
    model(data.x, data.index, attr=data.attr)
    model.kept = {"matrix": torch.eye(2).to_sparse_csr(), "data": Data(x=model.last)}
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        gf.summary(model, data.x, data.index, attr=data.attr)
    with pytest.raises(TypeError, match="attr"):
        gf.summary(model, data.x, data.index)
    assert torch.get_rng_state().equal(generator)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not any("forward" in vars(module) for module in model.modules())
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        gf.summary(Everything)
