"""Stored Graphs and modules carry a format version."""

import copy
import pickle
import pickletools

import pytest
import torch

import graphfuse as gf
from graphfuse import models

GRAPH_FORMAT_1 = {
    "version": 1,
    "edge_index": torch.tensor([[0, 1], [1, 1]], dtype=torch.int32),
    "edge_weight": torch.tensor([1.0, 3.0]),
    "num_nodes": 3,
    "normalization": "rw",
    "self_loops": False,
}


def test_a_graph_of_format_1_opens():
    graph = gf.Graph.__new__(gf.Graph)
    graph.__setstate__(GRAPH_FORMAT_1)
    assert gf.propagate(torch.tensor([[8.0], [4], [2]]), graph).tolist() == [[0], [5], [0]]


def test_a_state_dict_of_format_1_opens():
    layer = gf.FusedGCNPlus(2, norm=gf.FusedResNorm(track_running_stats=True))
    values = {"running_avg_nstd": 2.0, "running_max_nstd": 3.0, "num_batches_tracked": 7}
    layer.load_state_dict({f"norm.{name}": torch.tensor(v) for name, v in values.items()})
    assert {name: getattr(layer.norm, name).item() for name in values} == values


@pytest.mark.parametrize(
    ("stored", "key"),
    [(gf.Graph(torch.tensor([[0], [1]])), "version"), (gf.FusedGCNPlus(2), "_format_version")],
    ids=["Graph", "module"],
)
def test_a_newer_format_is_refused(stored, key):
    with pytest.raises(ValueError, match="upgrade graphfuse"):
        copy.copy(stored).__setstate__({**stored.__getstate__(), key: 3})


def test_pickles_name_only_public_paths():
    stored = gf.Graph(torch.tensor([[0], [1]])), gf.FusedGCNPlus(2, norm=gf.FusedResNorm())
    assert b"graphfuse._" not in pickle.dumps(stored)


@pytest.mark.parametrize("norm", models.NORMS)
@pytest.mark.parametrize("name", ["GCN", "GCNStar", "GraphSAGE", "GATv2", "APPNP", "GCNPlus"])
def test_pickles_of_models_name_only_public_paths(name, norm):
    stored = pickle.dumps(getattr(models, name)(4, 8, 3, norm=norm))
    strings = [value for _, value, _ in pickletools.genops(stored) if isinstance(value, str)]
    paths = [value for value in strings if value.startswith("graphfuse")]
    assert "graphfuse.models" in paths
    assert [path for path in paths if "._" in path] == []


@pytest.mark.parametrize("function", [gf.resnorm, gf.reference.propagate, gf.use_backend])
def test_functions_are_pickled_by_their_public_names(function):
    assert b"graphfuse._" not in pickle.dumps(function)
    assert pickle.loads(pickle.dumps(function)) is function
