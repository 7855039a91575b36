"""Activation and dropout: after ResNorm, alone, and in a whole GCN."""

import copy
import functools

import pytest
import torch
from torch.nn.functional import dropout, relu
from torch_geometric.nn import GCN

import graphfuse as gf
from graphfuse._cli.measure import forward_backward
from harness import agreeing_with, epoch_of
from report import OURS

# graphfuse's call, then the others. Alone, ResNorm is a yardstick: it does less.
LINES = {
    "ResNorm, ReLU and dropout": {
        OURS: lambda x: gf.resnorm(x, activation="relu", dropout=0.5),
        "gf.resnorm, F.relu, F.dropout": lambda x: dropout(relu(gf.resnorm(x))),
        "gf.resnorm alone": gf.resnorm,
    },
    "ReLU and dropout": {
        OURS: lambda x: gf.dropout(x, activation="relu"),
        "F.relu, F.dropout": lambda x: dropout(relu(x)),
        "the same, compiled": torch.compile(lambda x: dropout(relu(x)), dynamic=False),
    },
}


@pytest.mark.parametrize(("line", "name"), [(line, name) for line in LINES for name in LINES[line]])
def test_line(harness, graphs, line, name):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 500 if graphs.quick else 132_534, 256, device=graphs.device)

    def check(results):
        """Each contender has masks of its own, so the mask is read from its result."""
        kept = results[0] != 0
        before = gf.reference.resnorm if line.startswith("ResNorm") else torch.clone
        agreeing_with(forward_backward(lambda x: before(x) * kept * 2, x, grad))(results)
        assert abs(kept.float().mean() - 0.25) < 0.01
        assert results[0].min() == 0

    def runs(name):
        return functools.partial(forward_backward, LINES[line][name], x, grad)

    title = f"{line}, {len(x):,} x 256"
    harness.time_paired(title, name, runs, None if name == "gf.resnorm alone" else check)


@pytest.mark.parametrize("name", [OURS, "PyG CSR", "accelerate without dropout=True"])
def test_gcn_epoch(harness, graphs, name):
    torch.manual_seed(0)
    graph, device = graphs["arxiv"], graphs.device
    x, plain = graph.randn(128), GCN(128, 256, 3, 40, dropout=0.5).to(device).eval()
    on_csr = GCN(128, 256, 3, 40, dropout=0.5, normalize=False).to(device).eval()
    on_csr.load_state_dict(plain.state_dict())
    with torch.no_grad():
        check = agreeing_with([on_csr(x, graph.matrices[0])])

    def runs(name):
        model, adjacency = on_csr, graph.matrices[0]
        if name != "PyG CSR":
            model = gf.accelerate(copy.deepcopy(plain), dropout=name == OURS)
            adjacency = graph.edge_index
            with torch.no_grad():
                for _ in range(1 if graphs.quick else 4):  # until the graph has its last layout
                    check([model(x, adjacency)])
        return epoch_of(model.train(), x, adjacency, 40)

    harness.time_paired(f"Training epoch, 3-layer GCN with dropout, {graph.label}", name, runs)
