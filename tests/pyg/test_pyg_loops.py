"""The edges with loops, and their attributes, are made once and are never stale."""

import gc
import weakref

import pytest
import torch
from pyg_cases import D, N, check_calls, edges, pair

from graphfuse._graph import snapshots
from graphfuse.pyg import _attention_base, _loop_attributes
from support import assert_close


@pytest.fixture
def seen(monkeypatch):
    """The edges and the edge_attr of each call of the op. Attributes span several pieces."""
    calls, attend = [], _attention_base.attend

    def record(inputs, graph, *others, **keywords):
        calls.append((graph.pairs, inputs.edge_attr))
        return attend(inputs, graph, *others, **keywords)

    monkeypatch.setattr(_attention_base, "attend", record)
    monkeypatch.setattr(_loop_attributes, "_PIECE", 50)
    return calls


def inputs(has_loops=True):
    index = edges() if has_loops else edges()[:, :-2].clone()
    return torch.randn(N, D).double(), index, torch.randn(index.shape[1], 3).double()


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_layers_and_epochs_share_one_copy(flow, seen, monkeypatch):
    made, adopt = [], snapshots.adopt
    monkeypatch.setattr(snapshots, "adopt", lambda structure: made.append(1) or adopt(structure))
    x, index, attr = inputs()
    layers = [pair(name, edge_dim=3, flow=flow)[0] for name in ("GATConv", "GATv2Conv")]
    with torch.inference_mode():
        layers[0](x, index, attr)
    for layer in 2 * layers:
        layer(x, index, attr.clone()).sum().backward()
    assert all(pairs is seen[0][0] and rows is seen[0][1] for pairs, rows in seen)
    assert seen[0][0].dtype == torch.int32
    assert len(made) == (2 if flow == "source_to_target" else 3)


@pytest.mark.parametrize("has_loops", [True, False])
def test_no_edit_is_missed(has_loops, seen):
    (x, index, attr), layers = inputs(has_loops), pair("GATv2Conv", edge_dim=3)
    fill = torch.ones(3).double()

    def set_fill(value):
        layers[0].fill_value = layers[1].fill_value = value

    for change in (
        lambda: None,
        lambda: attr.mul_(2),
        lambda: attr.numpy()[-3].fill(5),
        lambda: attr.data[0].zero_(),
        lambda: index[:, 3].fill_(1),
        lambda: index.numpy()[0].sort(),
        lambda: set_fill("add"),
        lambda: set_fill(2.0),
        lambda: set_fill(fill),
        lambda: fill.numpy().fill(3),
        lambda: set_fill("mean"),
    ):
        change()
        check_calls(*layers, lambda layer: layer(x, index, attr), [])


def test_a_later_call_leaves_the_copy_that_backward_needs():
    (x, index, attr), gradients = inputs(), []
    for layer in pair("GATConv", edge_dim=3):
        loss = sum(layer(x, index, scale * attr).square().sum() for scale in (1, 2))
        gradients += torch.autograd.grad(loss, layer.lin_edge.weight)
    assert_close(*gradients)


def test_the_copies_go_with_the_edge_index(seen):
    x, index, attr = inputs()
    gc.disable()
    try:
        pair("GATConv", edge_dim=3)[0](x, index, attr).sum().backward()
        copies = [weakref.ref(tensor) for tensor in seen.pop()]
        assert all(copy() is not None for copy in copies)
        del index
        assert all(copy() is None for copy in copies)
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_compiled_layers_share_the_layout_with_loops(name, monkeypatch):
    made, adopt = [], snapshots.adopt
    monkeypatch.setattr(snapshots, "adopt", lambda structure: made.append(1) or adopt(structure))
    (x, index, _), (ours, theirs) = inputs(), pair(name)
    ours.compile(fullgraph=True, backend="aot_eager")
    for _ in range(3):
        check_calls(ours, theirs, lambda layer: layer(x, index), [])
    assert len(made) == 2
