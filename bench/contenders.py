"""GCN+ by graphfuse and by each peer. `build` returns a differentiable function of h."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

import graphfuse as gf
from graphfuse._cli import peers
from graphs import BenchGraph
from harness import skip_unless_it_fits

Call = Callable[[Tensor], Tensor]

LOOPS = tuple(f"{method} loop" for method in peers.CPU_METHODS)
PYG = ("PyG CSR", "PyG edge_index")
TELEPORT = 0.1  # alpha = 9


def build(name: str, graph: BenchGraph, width: int, K: int, mode: str = "plain") -> Call:
    """`mode` is "plain", "beta", "last step" or "every step"."""
    if name == "graphfuse":
        fused = graph.fused
        if mode in ("plain", "beta"):
            return lambda h: gf.gcn_plus(h, fused, K=K, repulsion=0.5 * (mode == "beta"))
        return lambda h: gf.gcn_plus_resnorm(h, fused, K=K, every_step=mode == "every step")
    device = graph.edge_index.device
    if name in LOOPS:
        method = name.removesuffix(" loop")
        if method not in peers.methods(device):
            pytest.skip(f"{method} does not run on {device.type}")
        return _loop(graph, method, K, mode)
    if name != "PyG CSR":  # the rest keep a message per edge, and a scaled copy of it
        skip_unless_it_fits(2 * 4 * graph.num_edges * width, device)
    if name == "compiled reference":
        fused = graph.fused
        return torch.compile(lambda h: gf.reference.gcn_plus(h, fused, K=K), dynamic=False)
    return (
        _torch_scatter(graph, K) if name == "torch-scatter" else _pyg(graph, K, name == "PyG CSR")
    )


def _loop(graph: BenchGraph, method: str, K: int, mode: str) -> Call:
    if mode == "beta":
        return _repelling_loop(graph, method, K)
    if mode == "plain":
        return peers.gcn_plus_loop(graph.matrices, method, K)
    norm = torch.compile(gf.reference.resnorm, dynamic=False)
    if mode == "last step":
        loop = peers.gcn_plus_loop(graph.matrices, method, K)
        return lambda h: norm(loop(h))
    forward, backward = (
        peers.product(matrix * (1 - TELEPORT), method) for matrix in graph.matrices
    )

    def run(h: Tensor) -> Tensor:
        z, scaled = h, TELEPORT * h
        for _ in range(K):
            z = norm(peers.Linear.apply(z, forward, backward).add_(scaled))
        return z

    return run


def _repelling_loop(graph: BenchGraph, method: str, K: int) -> Call:
    beta = 0.5 / graph.num_nodes
    degree = graph.edge_index[1].bincount(minlength=graph.num_nodes)[:, None] + 1
    push = 0.5 / degree / (9 + beta)

    def loop(matrix: Tensor, repel: Any) -> Call:
        multiply = peers.product(matrix, method)

        def run(h: Tensor) -> Tensor:
            z = h
            for _ in range(K):
                z = repel(multiply(z).addcmul_(z, push), z).lerp_(h, 1 / (10 + beta))
            return z

        return run

    forward = loop(graph.matrices[0], lambda y, z: y.addcmul_(push, z.mean(0), value=-1))
    backward = loop(graph.matrices[1], lambda y, z: y.sub_(push.T @ z / len(z)))
    return lambda h: peers.Linear.apply(h, forward, backward)


def _pyg(graph: BenchGraph, K: int, from_csr: bool) -> Call:
    from torch_geometric.nn import APPNP

    if from_csr:  # normalised beforehand, which is PyG's best case
        layer, matrix = APPNP(K, TELEPORT, normalize=False), graph.matrices[0]
        return lambda h: layer(h, matrix)
    layer = APPNP(K, TELEPORT, cached=True)
    return lambda h: layer(h, graph.edge_index, graph.weight)


def _torch_scatter(graph: BenchGraph, K: int) -> Call:
    segment_csr = pytest.importorskip("torch_scatter").segment_csr
    matrix = graph.matrices[0]
    offsets, columns = matrix.crow_indices().long(), matrix.col_indices().long()
    values = matrix.values()[:, None]

    def run(h: Tensor) -> Tensor:
        z = h
        for _ in range(K):
            z = segment_csr(z.index_select(0, columns).mul_(values), offsets).lerp(h, TELEPORT)
        return z

    return run
