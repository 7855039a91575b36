"""The benchmark graphs: real ones where the user has them, else generated stand-ins."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from torch import Tensor

import graphfuse as gf
import synthetic
from graphfuse._cli import graph_file, peers

# name: (the real graph's folder, the stand-in's label, its generator)
_SOURCES = {
    "proteins": (None, "proteins-like", synthetic.proteins_like),
    "arxiv": ("ogbn-arxiv", "arxiv-like", synthetic.arxiv_like),
    "cora": ("Cora", "Cora-like", synthetic.cora_like),
    "cnr": ("cnr-2000", "web-like", synthetic.web_like),
    "ddi": ("ogbl-ddi", None, None),
    "large": (None, "arxiv-like x10", lambda scale: synthetic.arxiv_like(10 * scale)),
    "base": (None, "arxiv-like", synthetic.arxiv_like),
    "minibatch": (None, "20,000 nodes", lambda scale: synthetic.arxiv_like(0.1181 * scale)),
}
_QUICK_SCALE = {"proteins": 0.003, "cora": 0.2, "large": 0.001, "minibatch": 0.05}


@dataclass
class BenchGraph:
    label: str
    edge_index: Tensor
    num_nodes: int
    weight: Tensor | None = None

    @property
    def num_edges(self) -> int:
        return self.edge_index.shape[1]

    @functools.cached_property
    def fused(self) -> gf.Graph:
        return gf.Graph(self.edge_index, self.weight, num_nodes=self.num_nodes)

    @functools.cached_property
    def matrices(self) -> tuple[Tensor, Tensor]:
        return peers.propagation_matrices(self.edge_index, self.weight, self.num_nodes)

    def randn(self, width: int) -> Tensor:
        return torch.randn(self.num_nodes, width, device=self.edge_index.device)


class Graphs:
    """Loads by name, with "+weighted" or "+shuffled" appended for a variant. Keeps the last."""

    def __init__(self, folder: Path | None, device: torch.device, quick: bool) -> None:
        if folder is not None and not folder.is_dir():
            raise pytest.UsageError(f"--graphs: {folder} is not a folder")
        self.folder, self.device, self.quick = folder, device, quick
        self._plain = functools.lru_cache(maxsize=1)(self._load)

    def __getitem__(self, name: str) -> BenchGraph:
        name, _, variant = name.partition("+")
        graph = self._plain(name)
        if variant == "weighted":
            weight = 0.5 + torch.rand(graph.num_edges, device=self.device)
            return replace(graph, label=f"{graph.label}, weighted", weight=weight)
        if variant == "shuffled":
            new_ids = torch.randperm(graph.num_nodes, device=self.device)
            label = f"{graph.label}, shuffled ids"
            return replace(graph, label=label, edge_index=new_ids[graph.edge_index])
        return graph

    def _load(self, name: str) -> BenchGraph:
        real, label, generate = _SOURCES[name]
        if self.folder and real and (found := self._read(self.folder, real)) is not None:
            both = torch.cat([found, found.flip(0)], 1).long()
            size = int(both.max()) + 1
            keys = (both[0] * size + both[1])[both[0] != both[1]].unique()
            edges, label = torch.stack([keys // size, keys % size]), real
        elif generate is None:
            pytest.skip(f"{real} has no stand-in; name its folder with --graphs")
        else:
            edges = generate(_QUICK_SCALE.get(name, 0.005) if self.quick else 1.0)
        return BenchGraph(label, edges.to(self.device), int(edges.max()) + 1)

    @staticmethod
    def _read(folder: Path, name: str) -> Tensor | None:
        if (matrix := folder / name / "adj.npz").exists():
            return graph_file.read(matrix)[0]
        if (planetoid := folder / "planetoid" / name / "raw").exists():
            from torch_geometric.io import read_planetoid_data

            return read_planetoid_data(str(planetoid), name).edge_index
        return None
