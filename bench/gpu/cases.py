"""The report's cases, at full size and as toys, and their generated graphs."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import synthetic


class Size(NamedTuple):
    device: torch.device
    toy: bool
    rows: int  # for ResNorm
    width: int
    K: int
    small_width: int  # on Cora and on fresh graphs
    small_K: int
    rounds: int  # of a timing
    burst_seconds: float  # that a candidate runs for in each round, unless one call takes longer


FULL = Size(torch.device("cuda", 0), False, 132_534, 256, 16, 64, 10, 7, 0.04)
TOY = Size(torch.device("cpu"), True, 8, 8, 2, 8, 2, 1, 0.0)


class Generated(NamedTuple):
    generator: Callable[[float], Tensor]
    nodes: int
    edges: int  # roughly
    scale: float
    toy_scale: float


GRAPHS = {
    "proteins-like": Generated(synthetic.proteins_like, 132_534, 79_000_000, 1.0, 2e-7),
    "arxiv-like": Generated(synthetic.arxiv_like, 169_343, 2_300_000, 1.0, 3e-5),
    "web-like": Generated(synthetic.web_like, 325_557, 5_500_000, 1.0, 1.5e-5),
    "cora-like": Generated(synthetic.cora_like, 2_708, 10_500, 1.0, 2e-3),
    "fresh": Generated(synthetic.cora_like, 20_000, 78_000, 20_000 / 2_708, 2e-3),
}


class Case(NamedTuple):
    graph: str | None  # GCN+ on this graph, or ResNorm
    dtype: torch.dtype = torch.float32

    @property
    def is_small(self) -> bool:
        return self.graph in ("cora-like", "fresh")


RESNORM = Case(None)
PROTEINS = Case("proteins-like")
PROTEINS_BFLOAT16 = Case("proteins-like", torch.bfloat16)
ARXIV = Case("arxiv-like")
WEB = Case("web-like")
CORA = Case("cora-like")
FRESH = Case("fresh")  # laid out anew at each call


def load_edges(name: str, size: Size, scratch: Path) -> Tensor:
    """On the CPU, in int32. Kept in `scratch` for the next process."""
    path, graph = scratch / f"{name}.pt", GRAPHS[name]
    if not path.exists():
        edges = graph.generator(graph.toy_scale if size.toy else graph.scale)
        torch.save(edges.int(), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return torch.load(path)
