"""graphfuse demo"""

import argparse
import contextlib
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

import graphfuse as gf

from . import measure, memory, peers
from .planted import planted_edges

Layer = Callable[[Tensor], Tensor]
_NODES, _CLASSES, _WIDTH, _STEPS, _EPOCHS = 20_000, 8, 64, 10, 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measure.add_device_argument(parser)


def run(args: argparse.Namespace) -> int:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    classes = rng.integers(_CLASSES, size=_NODES)
    edge_index = planted_edges(rng, classes, rng.lognormal(0, 1.2, _NODES), 6 * _NODES, 0.75)
    edge_index = edge_index.to(args.device)
    graph = gf.Graph(edge_index, num_nodes=_NODES)
    degree = edge_index[1].bincount()
    print(
        f"Graph: {_NODES:,} nodes, {graph.num_edges:,} edges, "
        f"median degree {degree.median()}, largest {degree.max()}"
    )
    agrees = _compare(graph, edge_index)
    _compare_messages(edge_index)
    _train(graph, torch.from_numpy(classes).to(args.device))
    return 0 if agrees else 1


def _compare(graph: gf.Graph, edge_index: Tensor) -> bool:
    h, grad = torch.randn(2, _NODES, _WIDTH, device=graph.device)
    print(f"Back end: {gf.backend_for(h)} on {h.device}")
    print(f"\nGCN+ with ResNorm, K = {_STEPS}, D = {_WIDTH}, forward and backward")

    def fused(h: Tensor) -> Tensor:
        return gf.gcn_plus_resnorm(h, graph, K=_STEPS)

    wide = measure.float64_device(graph.device)
    exact = measure.forward_backward(
        lambda h: gf.reference.gcn_plus_resnorm(h, graph.to(wide), K=_STEPS),
        h.to(wide).double(),
        grad.to(wide).double(),
    )
    errors = list(map(measure.relative_error, measure.forward_backward(fused, h, grad), exact))
    agrees = all(error <= measure.TOLERANCE for error in errors)
    print(
        f"  error against the float64 reference: output {errors[0]:.1e}, gradient {errors[1]:.1e}"
        + ("" if agrees else f"  TOO LARGE (the limit is {measure.TOLERANCE})")
    )
    matrices = peers.propagation_matrices(edge_index, None, _NODES)
    method = peers.methods(graph.device)[0]
    loop = peers.gcn_plus_loop(matrices, method, _STEPS, device=graph.device)
    entries = matrices[0].to_sparse_coo()
    ends, weight = entries.indices().flip(0).to(h.device), entries.values()[:, None].to(h.device)

    def usual(h: Tensor) -> Tensor:
        z = h
        for _ in range(_STEPS):
            z = _scattered(weight * z.index_select(0, ends[0]), ends[1]).lerp(h, 0.1)
        return gf.reference.resnorm(z)

    others = {
        "gather and scatter": usual,
        f"{method} loop": lambda h: gf.reference.resnorm(loop(h)),
    }
    _race(fused, others, h, grad)
    return agrees


def _compare_messages(edge_index: Tensor) -> None:
    h, grad = torch.randn(2, _NODES, _WIDTH, device=edge_index.device)
    features = torch.randn(edge_index.shape[1], 8, device=h.device)
    encoder = nn.Linear(8, _WIDTH).to(h.device)
    print("\nA layer with edge features, the sum of relu(x_j + W e), forward and backward")

    def message(x_j: Tensor, x_i: Tensor | None, e: Tensor) -> Tensor:
        return (x_j + encoder(e)).relu()

    def usual(h: Tensor) -> Tensor:
        return _scattered(message(h.index_select(0, edge_index[0]), None, features), edge_index[1])

    def fused(h: Tensor) -> Tensor:
        return gf.aggregate(edge_index, message, source=h, edge=features)

    _race(fused, {"gather and scatter": usual}, h, grad)


def _scattered(messages: Tensor, targets: Tensor) -> Tensor:
    index = targets[:, None].expand_as(messages)
    return messages.new_zeros(_NODES, _WIDTH).scatter_add_(0, index, messages)


def _race(fused: Layer, others: dict[str, Layer], h: Tensor, grad: Tensor) -> None:
    calls = {"graphfuse": fused} | others
    for call in calls.values():
        measure.forward_backward(call, h, grad)
    times = measure.median_seconds([*calls.values()], h, grad, rounds=3)
    for (name, call), seconds in zip(calls.items(), times, strict=True):
        peak = _peak(partial(measure.forward_backward, call, h, grad), h.device)
        gain = f"{seconds / times[0]:6.1f}x as long" * (call is not fused)
        print(f"  {name:<22}{seconds * 1e3:8.1f} ms{peak}{gain}")


def _peak(run: Callable[[], object], device: torch.device) -> str:
    """Nothing, where the system does not tell."""
    with contextlib.suppress(OSError, AttributeError):
        if device.type in ("cpu", "cuda") and (most := memory.weighed(run, device)[1]):
            return f"{most / 1e6:7.0f} MB"
    return ""


def _train(graph: gf.Graph, labels: Tensor) -> None:
    centers = torch.randn(_CLASSES, 32, device=graph.device)
    x = centers[labels] + 2.5 * torch.randn(_NODES, 32, device=graph.device)
    known = torch.rand(_NODES, device=graph.device) < 0.05
    encoder = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, _CLASSES)).to(graph.device)
    propagation = gf.FusedGCNPlus(_STEPS, norm=gf.FusedResNorm())
    optimizer = torch.optim.Adam(encoder.parameters(), lr=0.01, weight_decay=5e-3)
    print(f"\nTraining GCN+ with ResNorm on 5% of the labels, {_CLASSES} classes")
    for epoch in range(1, _EPOCHS + 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(propagation(encoder(x), graph)[known], labels[known])
        loss.backward()
        optimizer.step()
        if epoch % 20 == 0:
            print(f"  epoch {epoch}: loss {loss.item():.3f}")
    with torch.no_grad():
        right = propagation(encoder(x), graph).argmax(1) == labels
    print(f"  test accuracy: {right[~known].float().mean().item():.1%}")
