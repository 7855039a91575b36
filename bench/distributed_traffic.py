"""Bytes exchanged and memory per rank, for gcn_plus_resnorm forward and backward on a ShardedGraph.

    python bench/distributed_traffic.py --ranks 2 4 --graph adjacency.npz

The ranks are CPU processes on this machine, over gloo. Bytes are counted at the collectives. Memory
is the growth of a process's peak resident set, from before it reads its edges, so this needs Linux.
Each rank's result is checked against one process with an ordinary Graph.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor

import graphfuse as gf
import synthetic
from graphfuse.distributed import ShardedGraph


class Workload(NamedTuple):
    folder: Path  # holds the edges, the features, and what one process computed
    num_nodes: int
    num_edges: int
    width: int
    K: int
    every_step: bool

    def read(self, name: str, rows: slice, width: int, dtype: type) -> Tensor:
        """Some rows of a stored matrix, without touching the others."""
        offset, count = rows.start * width * np.dtype(dtype).itemsize, rows.stop - rows.start
        values = np.fromfile(self.folder / name, dtype, count * width, offset=offset)
        return torch.from_numpy(values).view(count, width)

    def run(self, x: Tensor, graph: Any) -> dict[str, Tensor]:
        out = gf.gcn_plus_resnorm(x.requires_grad_(), graph, K=self.K, every_step=self.every_step)
        return {"output": out.detach(), "gradient": torch.autograd.grad(out, x, x.detach())[0]}


class Row(NamedTuple):
    nodes: int
    edges: int
    halo: int
    received: int  # bytes of feature rows, forward and backward
    memory: int


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def count_received() -> list[int]:
    """A list that gains the size of each later all-to-all's result."""
    sizes, exchange = [], dist.all_to_all_single

    def counted(out: Tensor, *arguments: Any, **keywords: Any) -> None:
        sizes.append(out.nbytes)
        exchange(out, *arguments, **keywords)

    mock.patch.object(dist, "all_to_all_single", counted).start()
    return sizes


def measure(rank: int, size: int, work: Workload, rows: Any) -> None:
    torch.set_num_threads(1)
    store = f"file://{work.folder}/store-{size}"
    dist.init_process_group("gloo", store, world_size=size, rank=rank)
    work.run(torch.randn(2, work.width), torch.tensor([[0], [1]]))  # loads the libraries
    before = memory("VmRSS")

    part = slice(work.num_edges * rank // size, work.num_edges * (rank + 1) // size)
    build = gf.Graph if size == 1 else ShardedGraph
    graph = build(work.read("edges", part, 2, np.int64).T, num_nodes=work.num_nodes)
    own = slice(0, work.num_nodes) if size == 1 else graph.own_nodes
    received = count_received()
    results = work.run(work.read("features", own, work.width, np.float32), graph)
    peak = memory("VmHWM") - before

    for name, result in results.items():
        if size == 1:
            result.numpy().tofile(work.folder / name)
            continue
        expected = work.read(name, own, work.width, np.float32)
        if not (result - expected).norm() <= 1e-5 * expected.norm():
            raise RuntimeError(f"the {name} of rank {rank} differs from that of one process")
    held = (work.num_edges, 0) if size == 1 else (graph.num_own_edges, graph.num_halo_nodes)
    rows.put((rank, tuple(Row(own.stop - own.start, *held, sum(received), peak))))
    dist.destroy_process_group()


def load_edges(name: str, scale: float) -> Tensor:
    if name == "arxiv-like":
        return synthetic.arxiv_like(scale)
    import scipy.sparse

    matrix = scipy.sparse.load_npz(name)
    return torch.from_numpy(np.stack((matrix + matrix.T).nonzero())).long()


def report(size: int, work: Workload) -> None:
    queue = mp.get_context("forkserver").SimpleQueue()
    mp.start_processes(measure, (size, work, queue), size, start_method="forkserver")
    rows = [Row(*row) for _, row in sorted(queue.get() for _ in range(size))]
    for rank, row in enumerate(rows):
        print(
            f"| {size} | {rank} | {row.nodes:,} | {row.edges / work.num_edges:.1%} | {row.halo:,} "
            f"| {row.received / 1e6:,.1f} | {row.memory / 1e6:,.0f} |"
        )
    formula = 2 * work.K * sum(row.halo for row in rows) * work.width * 4
    if (counted := sum(row.received for row in rows)) != formula:
        raise RuntimeError(f"{counted} bytes were exchanged, but the formula gives {formula}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--graph", default="arxiv-like", help="or a SciPy sparse .npz file, which is symmetrised"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="the size of arxiv-like")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("-K", type=int, default=10)
    parser.add_argument("--every-step", action="store_true")
    arguments = parser.parse_args()
    if min(*arguments.ranks, arguments.width, arguments.K) < 1:
        parser.error("--ranks, --width and -K must be 1 or more")

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"  # or glibc keeps freed tensors resident
    mp.set_forkserver_preload(["graphfuse.distributed"])
    edges = load_edges(arguments.graph, arguments.scale)
    sizes = (int(edges.max()) + 1, edges.shape[1], arguments.width, arguments.K)
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(Path(folder), *sizes, arguments.every_step)
        edges.T.numpy().tofile(work.folder / "edges")
        torch.manual_seed(0)
        torch.randn(work.num_nodes, work.width).numpy().tofile(work.folder / "features")
        print(
            f"{work.num_nodes:,} nodes, {work.num_edges:,} edges, D = {work.width}, K = {work.K}, "
            f"float32, every_step={work.every_step}, {gf.backend_for(edges)} back end\n\n"
            "| ranks | rank | nodes | edges | halo | received, MB | peak memory, MB |\n"
            "|---|---|---|---|---|---|---|"
        )
        for size in sorted({1, *arguments.ranks}):
            report(size, work)


if __name__ == "__main__":
    main()
