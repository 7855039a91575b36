"""Files from `torch.save`."""

import os

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.transforms import ToSparseTensor

from graphfuse._tools.cli.bench import read_graph

EDGES, WEIGHT = torch.tensor([[1, 0], [0, 2]]), torch.tensor([0.5, 2.25])


def data(**changes):
    return Data(**{"x": torch.ones(4, 2), "edge_index": EDGES, "edge_weight": WEIGHT} | changes)


SAME_GRAPH = {
    "Data": lambda path: torch.save(data(), path),
    "dict": lambda path: torch.save(data().to_dict() | {0: 1, "num_nodes": None}, path),
    "list": lambda path: torch.save([data()], path),
    "num_nodes": lambda path: torch.save(data(x=None, num_nodes=4), path),
    "EdgeIndex": lambda path: torch.save(data(edge_index=EdgeIndex(EDGES)), path),
    "adj_t": lambda path: torch.save(ToSparseTensor(layout=torch.sparse_csr)(data()), path),
    "learnt": lambda path: torch.save(data(edge_weight=WEIGHT.bfloat16().requires_grad_()), path),
    "processed": lambda path: InMemoryDataset.save([data()], str(path)),
}


@pytest.mark.parametrize("form", SAME_GRAPH)
def test_every_form_is_the_same_graph(tmp_path, form):
    SAME_GRAPH[form](tmp_path / "g.pt")
    edges, weight, num_nodes = read_graph(tmp_path / "g.pt")
    assert (edges.tolist(), weight.tolist(), num_nodes) == (EDGES.tolist(), [0.5, 2.25], 4)


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_no_code_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(data(note=Trap(tmp_path / "ran")), tmp_path / "g.pt")
    with pytest.raises(ValueError, match=r"it holds \w+\.mkdir, and loading that could run code"):
        read_graph(tmp_path / "g.pt")
    assert not (tmp_path / "ran").exists()


def test_a_torch_whose_safe_loading_is_broken_is_refused(tmp_path, monkeypatch):
    torch.save(data(), tmp_path / "g.pt")
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.5.1"))
    with pytest.raises(ValueError, match=r"before torch 2\.6"):
        read_graph(tmp_path / "g.pt")


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda path: torch.save(HeteroData(), path), "save one Data of tensors"),
        (lambda path: torch.save([data(), data()], path), "expected one PyG Data"),
        (lambda path: InMemoryDataset.save([data(), data()], str(path)), "expected one PyG Data"),
        (lambda path: torch.save(EDGES, path), "must be edges of shape"),
        (lambda path: torch.save({"weight": WEIGHT}, path), r"found \['weight'\]"),
        (lambda path: torch.save(data(x=torch.ones(2, 2)), path), "node id 2"),
        (lambda path: torch.jit.script(torch.nn.ReLU()).save(str(path)), "TorchScript"),
        (lambda path: (torch.save(data(), path), os.truncate(path, 900)), "truncated"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*TorchScript")
def test_other_files_name_the_cause(tmp_path, save, cause):
    save(tmp_path / "g.pt")
    with pytest.raises(ValueError, match=cause):
        read_graph(tmp_path / "g.pt")


def test_an_edge_index_alone(tmp_path):
    torch.save(index := torch.tensor([[0, 1, 2], [1, 2, 0]]), tmp_path / "g.pt")
    assert read_graph(tmp_path / "g.pt")[0].equal(index)
