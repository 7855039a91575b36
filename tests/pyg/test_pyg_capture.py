"""Scripting, tracing, ONNX and compiling: what could be done to PyG's layers still can."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from pyg_cases import (
    AGGREGATING,
    ATTENDING,
    BASIC,
    WITHOUT_ATTENTION,
    D,
    N,
    call,
    edges,
    in_format,
    pair,
)

import graphfuse as gf
from support import assert_close

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:Converting sparse"
)
each_layer = pytest.mark.parametrize("name", WITHOUT_ATTENTION)


class Every(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(pair(name, torch.float32)[1] for name in BASIC)

    def forward(self, x, edge_index):
        return torch.cat([call(layer, x, edge_index) for layer in self.layers], 1)


@each_layer
def test_a_layer_scripts_as_pygs_and_stays_fused_itself(name, iterations):
    (ours, theirs), x = pair(name), torch.randn(N, D).double()
    with pytest.warns(UserWarning, match=f"{name} is PyG's and runs unfused"):
        scripted = torch.jit.script(ours)
    assert_close(call(scripted, x, edges()), call(theirs, x, edges()))
    assert not iterations
    call(ours, x, edges())
    assert iterations


def test_an_accelerated_model_scripts_and_stays_fused(iterations):
    theirs, x = pyg.GCN(D, 8, 2, cached=True), torch.randn(N, D)
    ours = gf.accelerate(copy.deepcopy(theirs))
    with pytest.warns(UserWarning, match="runs unfused"):
        scripted = torch.jit.script(ours)
    for model in (scripted, ours):
        assert_close(model(x, edges()), theirs(x, edges()))
    assert len(iterations) == 2


def test_a_jit_trace_holds_no_op_of_ours():
    theirs, x = Every(), torch.randn(N, D)
    traced = torch.jit.trace(gf.accelerate(copy.deepcopy(theirs)), (x, edges()))
    assert "graphfuse::" not in str(traced.inlined_graph)
    assert_close(traced(x, edges(1)), theirs(x, edges(1)))


def test_fx_traces_through_a_layer_where_it_can_in_pyg():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.GCNConv(D, 9, normalize=False)
            self.deep = pyg.GCN2Conv(9, 0.1, normalize=False)
            self.matrix = in_format("csr", edges(), None)[0].float()

        def forward(self, x):
            x = self.conv(x, self.matrix)
            return self.deep(x, x, self.matrix)

    theirs, x = Model(), torch.randn(N, D)
    expected = theirs(x)
    assert_close(torch.fx.symbolic_trace(gf.accelerate(theirs))(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    theirs, x, path = pyg.GCN(D, 8, 1).eval(), torch.randn(N, D), str(tmp_path / "model.onnx")
    ours = gf.accelerate(copy.deepcopy(theirs))
    ours(x, edges())
    names = {"input_names": ["x", "edge_index"], "opset_version": 18}
    torch.onnx.export(ours, (x, edges()), path, dynamo=dynamo, **names)
    index = edges().flip(0)
    (out,) = runtime.InferenceSession(path).run(None, {"x": x.numpy(), "edge_index": index.numpy()})
    assert_close(torch.from_numpy(out), theirs(x, index))


@pytest.mark.slow
def test_onnx_of_a_model_that_holds_a_graph(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.graph = pair("SGConv", torch.float32)[0], gf.Graph(edges(), num_nodes=N)

        def forward(self, x):
            return self.conv(x, self.graph)

    runtime = pytest.importorskip("onnxruntime")
    model, x, path = Model(), torch.randn(N, D), str(tmp_path / "model.onnx")
    torch.onnx.export(model, (x.cos(),), path, dynamo=False, input_names=["x"], opset_version=18)
    (out,) = runtime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(out), model(x))


@pytest.mark.parametrize(("form", "normalize"), [("csr", False), ("coo", True)])
def test_compiled_code_given_a_torch_matrix_is_fused(form, normalize):
    torch.compiler.reset()
    (ours, theirs), x = pair("GCNConv", normalize=normalize), torch.randn(N, D).double()
    (matrix,), ops = in_format(form, edges(), None), []

    def backend(program, _):
        ops.extend(str(node.target) for node in program.graph.nodes)
        return program

    assert_close(torch.compile(lambda x: ours(x, matrix), backend=backend)(x), theirs(x, matrix))
    assert torch.__version__ < "2.11" or any("graphfuse.iterate" in op for op in ops)


@pytest.mark.parametrize("name", [*AGGREGATING, *ATTENDING])
def test_a_layer_exports_with_unbounded_sizes(name):
    (ours, theirs), x = pair(name), torch.randn(N, D, dtype=torch.float64)
    sizes = {0: torch.export.Dim("nodes", min=2)}, {1: torch.export.Dim("edges", min=2)}
    program = torch.export.export(ours, (x, edges()), dynamic_shapes=sizes, strict=False)
    smaller = x[:9], edges()[:, :30] % 9
    assert_close(program.module()(*smaller), theirs(*smaller))


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("aggr", ["max", "min"])
def test_onnx_of_an_extreme(aggr, dynamo, tmp_path):
    runtime, path = pytest.importorskip("onnxruntime"), str(tmp_path / "model.onnx")
    (ours, theirs), x = pair("SAGEConv", torch.float32, aggr=aggr), torch.randn(N, D)
    options = {"input_names": ["x", "edge_index"], "opset_version": 18, "dynamo": dynamo}
    axes = None if dynamo else {"x": {0: "n"}, "edge_index": {1: "e"}}
    torch.onnx.export(ours.eval(), (x, edges()), path, dynamic_axes=axes, **options)
    x, index = (x, edges().flip(0)) if dynamo else (torch.randn(2 * N, D), 2 * edges()[:, :40])
    (out,) = runtime.InferenceSession(path).run(None, {"x": x.numpy(), "edge_index": index.numpy()})
    assert_close(torch.from_numpy(out), theirs(x, index))
