"""torch.onnx.export gives a file of standard operators, with either exporter."""

import pytest
import torch
from op_cases import D, E, N

import graphfuse as gf
from support import assert_close, features, random_edges

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
    ),
]


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = torch.nn.Parameter(torch.randn(2, D))
        self.tracking = gf.FusedResNorm(D, activation="gelu", dropout=0.5, track_running_stats=True)
        self.layer = gf.FusedGCNPlus(1, repulsion=0.3, norm=gf.FusedResNorm(), every_step=True)

    def forward(self, x, edges, weight, batch):
        heads = torch.stack([x, x.sin()], 1)
        return (
            self.tracking(x),
            gf.dropout(x, training=self.training, activation="elu"),
            self.layer(x, edges, weight, batch),
            gf.gcn_plus_resnorm(heads, edges, K=1, repulsion=0.3, node_dim=0),
            gf.propagate(x, edges, self.filter, self_loops=False),
            torch.stack(gf.node_stats(x), 1),
            gf.spmm(edges, x, "mean"),
            gf.spmm(edges, heads, "max", edge_weight=torch.stack([weight, -weight], 1)),
            *gf.gat(heads, x[:, :2], x[:, 2:4], edges, return_weights=True),
        )


def inputs(nodes, edges, graphs):
    batch = torch.arange(nodes) % graphs * 100
    return features(nodes, D), random_edges(nodes, edges), torch.rand(edges) + 1, batch


@pytest.mark.parametrize("dynamo", [False, True], ids=["TorchScript", "torch.export"])
def test_the_file_matches_on_another_graph(dynamo, tmp_path):
    model, example, file = Everything(), inputs(N, E, 2), str(tmp_path / "model.onnx")
    model(*example)
    axes = {"x": {0: "N"}, "edges": {1: "E"}, "weight": {0: "E"}, "batch": {0: "N"}}
    sizes = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    options = {"dynamo": dynamo, "input_names": list(axes), "opset_version": 18, "verbose": False}
    if dynamo:
        options["optimize"] = False  # which takes most of the time
    torch.onnx.export(model.eval(), example, file, **options, **sizes)
    other = inputs(N + 5, E + 9, 3)
    feed = {name: value.numpy() for name, value in zip(axes, other, strict=True)}
    found = onnxruntime.InferenceSession(file).run(None, feed)
    for actual, expected in zip(found, model(*other), strict=True):
        assert_close(torch.from_numpy(actual), expected)


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_an_extremum_with_fixed_shapes(reduce, tmp_path):
    class Extremum(torch.nn.Module):
        def forward(self, x, edges):
            return gf.spmm(edges, x, reduce)

    feed, file = {"x": features(N, D), "edges": random_edges(N, 9)}, str(tmp_path / "model.onnx")
    options = {"dynamo": False, "input_names": list(feed), "opset_version": 18}
    torch.onnx.export(Extremum(), tuple(feed.values()), file, **options)
    (found,) = onnxruntime.InferenceSession(file).run(None, {k: v.numpy() for k, v in feed.items()})
    assert_close(torch.from_numpy(found), Extremum()(**feed))


def test_dropout_inside_attention_is_drawn_by_the_file(tmp_path):
    class Dropping(torch.nn.Module):
        def forward(self, x, edges):
            return gf.gat(x, x[..., 0], x[..., 0], edges, dropout=0.5)

    feed = {"x": torch.ones(500, 1, 1), "edges": torch.arange(500).expand(2, -1).contiguous()}
    file, options = str(tmp_path / "model.onnx"), {"input_names": list(feed), "dynamo": True}
    torch.onnx.export(Dropping(), tuple(feed.values()), file, **options)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(file, settings)
    (found,) = session.run(None, {name: x.numpy() for name, x in feed.items()})
    assert set(found.flatten().tolist()) == {0, 2}
