"""What can be said of the Triton back end's speed without a GPU. Prints the tables of docs/gpu.md.

    python bench/gpu_counts.py [ADJACENCY.npz ...]

Host time is measured, through Triton's real launcher over a driver that does nothing. Launches and
torch ops are counted. Reads from memory come from a model, on generated graphs and on any given.
"""

import copy
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch_geometric.nn import APPNP

import graphfuse as gf
import synthetic
from gpu import stand_in
from gpu.l2_model import Gather, mesh, small_graphs
from gpu.tally import tally
from graphfuse._tools.cli.measure import forward_backward, seconds
from test_bench_layers import LAYERS, step

sys.path.append(str(Path(__file__).parents[1] / "tests" / "compiled"))
import null_driver

ROUNDS, CALLS = 41, 10


def row(*cells: object) -> None:
    print("|", " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells), "|")


def host_seconds(call: Callable[[Tensor], Tensor], x: Tensor) -> float:
    return seconds(partial(forward_backward, call, x, x), x.device, CALLS)


def host_costs() -> None:
    """The peer runs on a graph of two nodes, so that its time too is the host's alone."""
    edges, pair, appnp = synthetic.cora_like(), torch.tensor([[0, 1], [1, 0]]), APPNP(10, 0.1)
    x = torch.randn(int(edges.max()) + 1, 4)
    row("forward and backward", "launches", "host, us", "share of PyG's APPNP")
    with null_driver.active() as driver:
        graph = gf.Graph(edges)
        for name, call in {
            "ResNorm": gf.resnorm,
            "GCN+, K = 10": partial(gf.gcn_plus, graph=graph, K=10),
            "with every_step": partial(gf.gcn_plus_resnorm, graph=graph, K=10, every_step=True),
        }.items():
            before = driver.launches
            forward_backward(call, x, x)
            launches = driver.launches - before
            peer = partial(appnp, edge_index=pair)
            pairs = [(host_seconds(call, x), host_seconds(peer, x[:2])) for _ in range(ROUNDS)]
            microseconds = round(1e6 * statistics.median(ours for ours, _ in pairs))
            row(name, launches, microseconds, statistics.median(a / b for a, b in pairs))


def layers_on_small_graphs() -> None:
    """Neither side has work to speak of on so small a graph, so both times are the host's."""
    x, edges = torch.randn(4, 8, requires_grad=True), torch.tensor([[0, 1, 2, 3], [1, 2, 3, 1]])
    row("three layers on a fresh small graph", "host time over PyG's")
    with null_driver.active(), stand_in.active(), gf.use_backend("auto"):
        for name in ("SAGEConv", "GINConv", "GCNConv", "GATConv"):
            plain = torch.nn.ModuleList(LAYERS[name](8) for _ in range(3))
            runs = [
                partial(step, model, x, edges, is_fresh=True)
                for model in (gf.accelerate(copy.deepcopy(plain)), plain)
            ]
            pairs = [[seconds(run, x.device, CALLS) for run in runs] for _ in range(ROUNDS)]
            row(name, statistics.median(ours / theirs for ours, theirs in pairs))


def fresh_graphs() -> None:
    row("a fresh graph, forward and backward", "torch ops", "sorts", "waits")
    plain = synthetic.cora_like()
    for name, edges in {
        "Cora-like": plain,
        "with self loops": torch.cat([plain, plain[:1, :50].expand(2, -1)], 1),
        "20,000 nodes with hubs": synthetic.arxiv_like(0.118),
    }.items():
        x = torch.randn(int(edges.max()) + 1, 16)
        counted = tally(partial(forward_backward, partial(gf.gcn_plus, graph=edges, K=10), x, x))
        row(name, len(counted.ops), counted.sorts, counted.waits)


def symmetrized(path: Path) -> Tensor:
    matrix = scipy.sparse.load_npz(path).astype(bool)
    entries = (matrix + matrix.T).tocoo()
    return torch.from_numpy(np.stack([entries.col, entries.row])[:, entries.row != entries.col])


def locality(paths: list[Path]) -> None:
    row("D = 256", "reads of Z: step", "pieces", "busiest program", "useful lanes")
    graphs = {"small graphs": small_graphs, "mesh": mesh}
    for name, load in (graphs | {str(path): partial(symmetrized, path) for path in paths}).items():
        edges = load()
        x = torch.empty(int(edges.max()) + 1, 256)
        *pieces, step = (Gather(*one) for one in tally(partial(gf.propagate, x, edges)).launches)
        work = step.program_edges()
        lanes = edges.shape[1] / sum(launch.slots() for launch in (step, *pieces))
        in_pieces = sum((launch.reads_of_z() for launch in pieces), 0.0)
        row(name, step.reads_of_z(), in_pieces, float(work.max() / work.mean()), lanes)


if __name__ == "__main__":
    host_costs()
    layers_on_small_graphs()
    fresh_graphs()
    locality([Path(name) for name in sys.argv[1:]])
