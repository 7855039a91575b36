"""What is timed: GCN+ and ResNorm, by graphfuse and by its peers."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from graphfuse import _synthetic

ALPHA = 9.0
# Relative RMS error against float64.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1.5e-2}
GRAPHS = {"proteins-like": _synthetic.proteins_like, "arxiv-like": _synthetic.arxiv_like}

Run = Callable[[], tuple[Tensor, ...]]


class Size(NamedTuple):
    device: str
    scale: float  # of the graphs
    rows: int  # for ResNorm
    width: int
    K: int
    seconds: float  # to spend on one timing

    def features(self, rows: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(rows, self.width, device=self.device).to(dtype)


FULL = Size("cuda", 1.0, 132_534, 256, 16, 0.5)
TOY = Size("cpu", 0.0003, 40, 8, 2, 0.0)


def load_edges(name: str, size: Size, scratch: Path) -> Tensor:
    """A generated graph, kept in `scratch` for the next process."""
    path = scratch / f"{name}.pt"
    if not path.exists():
        torch.save(GRAPHS[name](size.scale).int(), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return torch.load(path).to(size.device)


def milliseconds(run: Callable[[], object], size: Size) -> float:
    """The median over five bursts of calls, host time included."""
    synchronize = torch.get_device_module(size.device).synchronize

    def burst(calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        synchronize()
        return (time.perf_counter() - start) / calls

    once = burst(1)
    if size.seconds == 0:
        return 1000 * once
    calls = max(1, round(size.seconds / 5 / once))
    return 1000 * statistics.median(burst(calls) for _ in range(5))


def relative_error(actual: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> float:
    """The worst RMS error among the results, over the columns that `expected` has."""
    pairs = zip(actual, expected, strict=True)
    errors = [(a[:, : e.shape[1]].double() - e).norm() / e.norm() for a, e in pairs]
    return float(torch.stack(errors).max())


def forward_and_backward(function: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> Run:
    def run() -> tuple[Tensor, ...]:
        leaf = x.detach().requires_grad_()
        y = function(leaf)
        return y.detach(), *torch.autograd.grad(y, leaf, grad)

    return run


def replayed(run: Run) -> Run:
    """`run` as a CUDA graph, which takes the host's share out of its time."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()

    def replay() -> tuple[Tensor, ...]:
        graph.replay()
        return results

    return replay


def normalized_csr(edges: Tensor, num_nodes: int, dtype: torch.dtype) -> Tensor:
    """deg^-1/2 (A + I) deg^-1/2 with 32-bit indices, for symmetric edges without loops."""
    loops = torch.arange(num_nodes, device=edges.device) * (num_nodes + 1)
    keys = torch.cat([edges[1].long() * num_nodes + edges[0], loops]).sort().values
    row, column = keys // num_nodes, keys % num_nodes
    degree = row.bincount()
    scale = degree.double().rsqrt()
    bounds = torch.cat([degree.new_zeros(1), degree.cumsum(0)])
    values = (scale[row] * scale[column]).to(dtype)
    return torch.sparse_csr_tensor(
        bounds.int(), column.int(), values, (num_nodes, num_nodes), check_invariants=False
    )


def sparse_loop(matrix: Tensor, h: Tensor, grad: Tensor, K: int) -> Run:
    """GCN+ and its gradient by cuSPARSE. The matrix is symmetric, so it is its cached transpose."""

    def iterate(start: Tensor) -> Tensor:
        z = start
        for _ in range(K):
            z = torch.addmm(start, matrix, z, beta=1 / (1 + ALPHA), alpha=ALPHA / (1 + ALPHA))
        return z

    return lambda: (iterate(h), iterate(grad))


def pyg_appnp(matrix: Tensor, h: Tensor, grad: Tensor, K: int) -> Run:
    from torch_geometric.nn import APPNP

    layer = APPNP(K, 1 / (1 + ALPHA), normalize=False)
    return forward_and_backward(lambda x: layer(x, matrix), h, grad)
