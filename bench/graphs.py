"""The benchmark graphs: real ones where the user has them, else generated stand-ins."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor

import graphfuse as gf
import synthetic
from graphfuse._tools import files
from graphfuse._tools.cli import peers


class Source(NamedTuple):
    folder: str | None  # the real graph's, which is also its label
    stand_in: str | None = None
    generate: Callable[[float], Tensor] | None = None
    scale: float = 1.0
    toy_scale: float = 0.005
    thin: Callable[[float], Tensor] | None = None  # fewer edges, which need the same GPU kernels


# In the order of the run, which leaves the largest for last.
SOURCES = {
    "cora": Source("Cora", "Cora-like", synthetic.cora_like, toy_scale=0.2),
    "minibatch": Source(None, "20,000 nodes", synthetic.arxiv_like, 0.1181),
    "tolokers": Source("tolokers", "tolokers-like", synthetic.tolokers_like, toy_scale=0.02),
    "physics": Source("Physics", "Physics-like", synthetic.physics_like, toy_scale=0.02),
    "ddi": Source("ogbl-ddi"),
    **{
        f"social{nodes}": Source(
            None,
            f"{nodes},000 nodes in communities, degree {degree}",
            partial(synthetic.communities, 1000 * nodes, degree),
            toy_scale=0.2 / nodes,
        )
        for nodes, degree in ((10, 200), (30, 100), (100, 50))
    },
    "mesh": Source(None, "a mesh", synthetic.mesh),
    "star": Source(None, "a star", synthetic.star),
    "arxiv": Source("ogbn-arxiv", "arxiv-like", synthetic.arxiv_like),
    "cnr": Source("cnr-2000", "web-like", synthetic.web_like),
    "large": Source(None, "arxiv-like x10", synthetic.arxiv_like, 10, 0.01),
    "proteins": Source(
        None,
        "proteins-like",
        synthetic.proteins_like,
        1,
        0.0006,
        partial(synthetic.proteins_like, density=0.02),
    ),
}


@dataclass
class BenchGraph:
    label: str
    edge_index: Tensor
    num_nodes: int
    weight: Tensor | None = None
    nodes: tuple[Tensor, Tensor] | None = None  # real features and labels

    @property
    def num_edges(self) -> int:
        return self.edge_index.shape[1]

    @functools.cached_property
    def fused(self) -> gf.Graph:
        return gf.Graph(self.edge_index, self.weight, num_nodes=self.num_nodes)

    @functools.cached_property
    def matrices(self) -> tuple[Tensor, Tensor]:
        return peers.propagation_matrices(self.edge_index, self.weight, self.num_nodes)

    def forget(self) -> None:
        """Frees what was built, for a case that needs the room."""
        vars(self).pop("fused", None)
        vars(self).pop("matrices", None)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(self.num_nodes, *shape, device=self.edge_index.device)


def load(
    name: str, device: torch.device, size: str, folder: Path | None, cache: Path | None
) -> BenchGraph:
    """`name` is a key of SOURCES, with "+weighted" or "+shuffled" appended for a variant.

    `size` is "full", "thin" or "toy". `folder` holds the real graphs, and `cache` generated ones.
    """
    name, _, variant = name.partition("+")
    graph = _load(name, device, size, None if size == "toy" else folder, cache)
    if variant == "weighted":
        weight = 0.5 + torch.rand(graph.num_edges, device=device)
        return replace(graph, label=f"{graph.label}, weighted", weight=weight)
    if variant == "shuffled":
        new_ids = torch.randperm(graph.num_nodes, device=device)
        label = f"{graph.label}, shuffled ids"
        return replace(graph, label=label, edge_index=new_ids[graph.edge_index])
    return graph


@functools.lru_cache(maxsize=1)
def _load(
    name: str, device: torch.device, size: str, folder: Path | None, cache: Path | None
) -> BenchGraph:
    source = SOURCES[name]
    found, *nodes = _read(folder, source.folder) if folder and source.folder else [None]
    if found is not None:
        both = torch.cat([found, found.flip(0)], 1).long()
        size = int(both.max()) + 1
        keys = (both[0] * size + both[1])[both[0] != both[1]].unique()
        edges, label = torch.stack([keys // size, keys % size]), source.folder
    elif source.generate is None:
        pytest.skip(f"{source.folder} has no stand-in; name its folder with --graphs")
    else:
        edges, label = generated(name, size, cache), source.stand_in
    nodes = tuple(part.to(device) for part in nodes) or None
    return BenchGraph(label, edges.to(device), int(edges.max()) + 1, nodes=nodes)


def generated(name: str, size: str, cache: Path | None) -> Tensor:
    source, path = SOURCES[name], cache and Path(cache, f"{name}-{size}.pt")
    if path and path.exists():
        return torch.load(path)
    generate = source.thin if size == "thin" and source.thin else source.generate
    edges = generate(source.toy_scale if size == "toy" else source.scale)
    if path:
        torch.save(edges, unfinished := path.with_suffix(f".{os.getpid()}"))
        unfinished.replace(path)
    return edges


def _read(folder: Path, name: str) -> list[Tensor | None]:
    """The edges, then the features and the labels if a case trains on them."""
    if (matrix := folder / name / "adj.npz").exists():
        return [files.read(matrix).graph.pairs]
    if (labelled := folder / name / f"{name}.npz").exists():
        with np.load(labelled) as file:
            parts = file["edges"].T, file["node_features"], file["node_labels"]
        return [torch.from_numpy(part) for part in parts]
    if (coauthor := folder / "coauthor" / name / "raw").exists():
        return [files.read(next(coauthor.glob("*.npz"))).graph.pairs]
    if (planetoid := folder / "planetoid" / name / "raw").exists():
        from torch_geometric.io import read_planetoid_data

        return [read_planetoid_data(str(planetoid), name).edge_index]
    return [None]
