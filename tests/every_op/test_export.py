"""torch.export."""

import io

import pytest
import torch
from op_cases import (
    E,
    Model,
    N,
    assert_same_with_gradients,
    every_call,
    sample,
    weights,
)

import graphfuse as gf
from support import assert_close, random_edges


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_takes_other_graphs(strict):
    model = Model(every_step=True)
    nodes, count = torch.export.Dim("nodes", min=2), torch.export.Dim("edges", min=2)
    program = torch.export.export(
        model,
        (sample(), random_edges(N, E), weights()),
        dynamic_shapes=({0: nodes}, {1: count}, {0: count}),
        strict=strict,
    )
    exported = reloaded(program)
    x, edges, weight = sample(N + 5), random_edges(N + 5, 30), torch.rand(30).double() + 1
    for _ in range(2):
        assert_same_with_gradients(exported(x, edges, weight), model(x, edges, weight), [x])
        edges.copy_(edges.flip(0))


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_carries_its_models_graph(strict):
    class Holder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.graph = gf.Graph(random_edges(N, E), weights().detach(), num_nodes=N)

        def forward(self, x):
            return every_call(gf, x, self.graph)

    model, x = Holder(), sample()
    exported, expected = reloaded(torch.export.export(model, (x,), strict=strict)), model(x)
    del model
    assert_close(exported(x), expected)


def test_a_program_exported_without_gradients_can_be_trained():
    model, x, edges = Model(every_step=True), sample(), random_edges(N, E)
    with torch.no_grad():
        exported = torch.export.export(model, (x, edges)).module()
    assert_same_with_gradients(exported(x, edges), model(x, edges), [x])


def test_an_op_refuses_a_device_that_its_back_end_cannot_serve(monkeypatch):
    with gf.use_backend("torch"):
        program = torch.export.export(gf.FusedResNorm(), (sample(),)).module()
    monkeypatch.setattr(gf._core.backends, "why_not", lambda name, device: "not on this device")
    with pytest.raises(RuntimeError, match=r"'torch' back end cannot run .* not on this device"):
        program(sample())


def test_a_batch_without_its_size_exports_for_any_number_of_nodes():
    x, batch, nodes = torch.randn(5, 4), torch.tensor([7, 2, 7, 0, 2]), torch.export.Dim("n", min=2)
    program = torch.export.export(gf.FusedResNorm(), (x, batch), dynamic_shapes=[{0: nodes}] * 2)
    for n in (2, 5):
        torch.testing.assert_close(program.module()(x[:n], batch[:n]), gf.resnorm(x[:n], batch[:n]))
