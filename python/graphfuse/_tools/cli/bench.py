"""graphfuse bench"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import graphfuse as gf

from .. import files
from ..files.edges import Reading
from . import file_flags, limits, measure, peers

_MATRICES = 6  # the input and the incoming gradient, and two results each of ours and of a peer


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("graph", type=Path, help=files.KINDS)
    parser.add_argument("--width", type=_positive, default=64, help="features per node (64)")
    parser.add_argument("--steps", type=_positive, default=10, help="K (10)")
    parser.add_argument("--rounds", type=_positive, default=3, help="timed runs of each (3)")
    measure.add_device_argument(parser)
    file_flags.add_arguments(parser)


def read_graph(
    path: Path, reading: Reading = files.AS_IT_SAYS
) -> tuple[Tensor, Tensor | None, int]:
    """The file's edges, its weights unless all are 1, and N."""
    (edges, weight, *_), num_nodes, arrays = files.read(path, reading)
    files.name_unused(path, arrays)
    if weight is not None:
        if not (weight := weight.float()).isfinite().all():
            raise ValueError(f"{path}: some values are NaN, infinite or too large for float32")
        if (weight < 0).any():  # as in most matrices that were not made as graphs
            files.tell(path, "using absolute values, since degrees cannot be negative")
            weight = weight.abs()
    return edges, None if weight is None or (weight == 1).all() else weight, num_nodes


def run(args: argparse.Namespace) -> int:
    index, weight, num_nodes = read_graph(args.graph, file_flags.reading(args))
    size = f"--width {args.width:,} on {num_nodes:,} nodes"
    limits.check_memory(_MATRICES * num_nodes * args.width, args.device, size)
    index, weight = index.to(args.device), None if weight is None else weight.to(args.device)
    graph = gf.Graph(index, weight, num_nodes=num_nodes)
    torch.manual_seed(0)
    h, grad = torch.randn(2, num_nodes, args.width, device=args.device)
    print(f"{graph}\nGCN+, K = {args.steps}, D = {args.width}, float32, forward and backward")

    def fused(h: Tensor) -> Tensor:
        return gf.gcn_plus(h, graph, K=args.steps)

    for _ in range(measure.calls_until_warm(args.width, args.steps)):
        results = measure.forward_backward(fused, h, grad)
    matrices = peers.propagation_matrices(index, weight, num_nodes)
    methods = peers.methods(args.device)
    loops = [peers.gcn_plus_loop(matrices, one, args.steps, device=args.device) for one in methods]
    gaps = [
        max(map(measure.relative_error, measure.forward_backward(loop, h, grad), results))
        for loop in loops
    ]
    ours, *others = measure.median_seconds([fused, *loops], h, grad, args.rounds)
    print(f"  {f'graphfuse ({gf.backend_for(h)})':<24}{ours * 1e3:10.2f} ms")
    for method, theirs, gap in zip(methods, others, gaps, strict=True):
        print(
            f"  {f'{method} loop':<24}{theirs * 1e3:10.2f} ms  {theirs / ours:5.1f}x as long; "
            f"results differ by {gap:.0e}"
        )
    return 0
