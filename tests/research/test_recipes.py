"""Runs each section of docs/recipes.md alone, and checks it against what it replaces."""

import re
from pathlib import Path
from types import SimpleNamespace

import lookalikes
import pytest
import torch
import torch_geometric.nn as pyg

from graphfuse._tools.train.readers import load_dataset
from support import assert_close

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
SECTIONS = (
    re.match(r"([^\n]*).*?^```python\n(.*?)^```", x, re.M | re.S) for x in PAGE.split("\n## ")
)
RECIPES = dict(found.groups() for found in SECTIONS if found)


def run(title):
    exec(compile(RECIPES[title], title, "exec"), names := {"__name__": "__main__"})
    return SimpleNamespace(**names)


def test_every_recipe_is_run_here():
    assert all(f'run("{title}")' in Path(__file__).read_text() for title in RECIPES)


def test_a_layer_of_ones_own():
    found = run("A layer of your own")
    assert_close(found.after, found.before)
    assert found.summary.endswith("Gated  fused")


def test_sparse_mm():
    found = run("Replacing torch.sparse.mm")
    assert_close(found.after, found.before)


def test_light_gcn():
    found = run("LightGCN")
    theirs = pyg.LightGCN(130, 64, 3)
    theirs.embedding = found.embedding
    assert_close(found.z, theirs.get_embedding(found.edge_index))
    assert found.embedding.weight.grad.any()


def test_dgl(monkeypatch):
    monkeypatch.setenv("DGLBACKEND", "pytorch")  # or DGL writes its choice to the home folder
    pytest.importorskip("dgl")
    found = run("A DGL model")
    assert_close(found.conv(found.g, found.x), found.SAGEConv.forward(found.conv, found.g, found.x))


def test_neighbour_sampling():
    found = run("Neighbour sampling")
    on_whole_graph = pyg.SAGEConv(16, 32)
    on_whole_graph.load_state_dict(found.conv.state_dict())
    assert_close(found.h, found.norm(on_whole_graph(found.x, found.edges)[found.targets]))


def test_sparse_features():
    found = run("Sparse input features")
    dropped = torch.zeros(200, 1000).index_put_(tuple(found.x.indices()), found.values)
    assert_close(found.h, dropped @ found.weight)


def test_proteins(tmp_path, monkeypatch):
    lookalikes.write_ogb(tmp_path / "data", "ogbn-proteins")
    monkeypatch.chdir(tmp_path)
    found = run("ogbn-proteins, with its edge features")
    assert_close(found.x, load_dataset("ogbn-proteins", tmp_path / "data").x)
    assert all(conv.lin_edge.weight.grad.any() for conv in found.model.convs)
    assert 0 < found.score < 1
