"""The peers of GCN+ and ResNorm, each a differentiable function of one matrix, and training."""

from collections.abc import Callable, Iterable
from typing import Any

import pytest
import torch
from torch import Tensor, nn

from graphfuse._tools.cli import peers
from graphs import BenchGraph
from harness import Run

Call = Callable[[Tensor], Tensor]

TELEPORT = 0.1  # alpha = 9


def resnorm(x: Tensor) -> Tensor:
    """The defaults of `gf.resnorm`, in the form that compiles to the fastest code."""
    variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
    nstd = (variance + 1e-5).sqrt()
    factor = nstd.mean() ** 0.5 * nstd**-0.6
    return x * factor + (nstd / nstd.amax() - 1) * mean * factor


def loop_with_norm(graph: BenchGraph, method: str, K: int, norm: Call) -> Call:
    """GCN+ with `norm` after every step."""
    forward, backward = (peers.product(one * (1 - TELEPORT), method) for one in graph.matrices)

    def run(h: Tensor) -> Tensor:
        z, scaled = h, TELEPORT * h
        for _ in range(K):
            z = norm(peers.Linear.apply(z, forward, backward).add_(scaled))
        return z

    return run


def repelling_loop(graph: BenchGraph, method: str, K: int) -> Call:
    """GCN+ with a repulsion of 0.5."""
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


def has_avx512(device: torch.device) -> bool:
    if device.type != "cpu":
        return False
    from graphfuse._core import cpp

    return cpp.ISAS[cpp.isa] == "avx512"


def with_avx2(run: Run) -> Run:
    """Limits graphfuse alone: torch and FBGEMM choose their instruction set once, as they load."""
    from graphfuse._core import cpp

    def limited() -> Any:
        before, cpp.isa = cpp.isa, cpp.ISAS.index("avx2")
        try:
            return run()
        finally:
            cpp.isa = before

    return limited


def dgl_graph(edge_index: Tensor, num_nodes: int) -> Any:
    """With 32-bit ids, and every format built."""
    built = pytest.importorskip("dgl").graph(tuple(edge_index.int()), num_nodes=num_nodes)
    built.create_formats_()
    return built


def epoch_of(
    model: nn.Module, batches: Callable[[], Iterable[tuple[Any, ...]]], autocasts: bool = False
) -> Callable[[], Tensor]:
    """A step on each batch: the model's inputs, and last the labels of its first rows."""
    optimizer = torch.optim.Adam(model.train().parameters())

    def epoch() -> Tensor:
        for *inputs, labels in batches():
            optimizer.zero_grad()
            with torch.autocast(labels.device.type, torch.bfloat16, autocasts):
                logits = model(*inputs)
                logits = logits if len(logits) == len(labels) else logits[: len(labels)]
                loss = nn.functional.cross_entropy(logits, labels)
            loss.backward()
            optimizer.step()
        return loss.detach()

    return epoch


def is_finite(result: Tensor) -> None:
    assert result.isfinite().all()
