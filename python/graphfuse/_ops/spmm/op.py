"""graphfuse::spmm, on [S, D] matrices. Its gradients are written once for every back end."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.library import Outputs
from ..._core.tensors import as_matrix, compute_dtype, empty
from ..._graph.structure import Adjacency, Layout, Size, graph_kernels
from ..base import Backward, Binding, Gradients, GraphOp
from . import spec
from .spec import SIGNS, Maxima, spmm_kernels


class Arguments(NamedTuple):
    x: Tensor
    num_targets: int | None  # None where T = S, since torch.jit.trace would freeze a number
    keep: bool  # whether a maximum also returns its peaks and ties
    weight: Tensor | None  # [E], or [E, H] to cut the columns into H heads
    edges: Tensor
    reduce: str
    backend: str


class Aggregation(Binding):
    def __init__(self, backend: str, adjacency: Adjacency, reduce: str, dtype: torch.dtype) -> None:
        self.kernels, self.adjacency, self.scale = spmm_kernels[backend], adjacency, None
        if reduce == "mean":
            structure, dtype = adjacency.structure, compute_dtype(dtype)
            self.scale = structure.memo.remember(
                ("inverse counts", dtype),
                lambda: graph_kernels[backend].inverse_counts(structure, dtype),
            )

    def add_up(self, x: Tensor, transposed: bool) -> Tensor:
        """A sum or a mean, or else its gradient in x."""
        return self.kernels.add_up(self.adjacency, transposed, x, self.scale)


class _Spmm(GraphOp[Arguments, Aggregation]):
    """Backward reads a maximum's peaks, since the result may be rounded or be changed in place."""

    name, signature, inputs = "spmm", Arguments, ("x", "weight")
    num_outputs, num_kept = 3, 2

    def size(self, args: Arguments) -> Size:
        return args.x.shape[0], args.x.shape[0] if args.num_targets is None else args.num_targets

    def bind(self, args: Arguments, layout: Layout) -> Aggregation:
        return Aggregation(args.backend, self.adjacency(args, layout), args.reduce, args.x.dtype)

    def check(self, args: Arguments) -> None:
        checks.features("x", x := args.x)
        if x.dim() != 2:
            raise ValueError(f"this program was traced on [S, D] features, got {list(x.shape)}")
        checks.count("num_targets", args.num_targets or 0)
        heads = 0 if args.weight is None or args.weight.dim() != 2 else args.weight.shape[1]
        divides = heads > 0 and x.shape[1] % heads == 0
        self.check_graph(x, args.edges, args.weight, heads if divides else None)

    def fake(self, args: Arguments) -> Outputs:
        out = args.x.new_empty(self.size(args)[1], args.x.shape[1])
        if not args.keep or args.reduce not in SIGNS:
            return out, None, None
        return out, *(torch.empty_like(out, dtype=compute_dtype(out.dtype)) for _ in range(2))

    def forward(self, bound: Aggregation, args: Arguments) -> Outputs:
        if args.reduce not in SIGNS:
            return bound.add_up(as_matrix(args.x), False), None, None
        sign = SIGNS[args.reduce]
        return bound.kernels.maximum(bound.adjacency, as_matrix(args.x), sign, args.keep)

    def backward(self, bound: Aggregation, args: Arguments, given: Backward) -> Gradients:
        grad, for_x = as_matrix(given.grad), "x" in given.wanted
        dtype, maxima, d_x = compute_dtype(grad.dtype), None, None
        if args.reduce not in SIGNS:
            d_x = bound.add_up(grad, True) if for_x else None
            if "weight" not in given.wanted:
                return {"x": d_x}
            x, shares = (
                as_matrix(args.x),
                grad.to(dtype) if bound.scale is None else grad * bound.scale[:, None],
            )
        else:
            x, (peaks, ties) = as_matrix(args.x), given.kept
            if peaks is None:
                _, peaks, ties = self.forward(bound, args._replace(keep=True))
            assert peaks is not None and ties is not None  # noqa: PT018
            shares = torch.div(grad, ties, out=empty(grad, dtype=dtype))
            maxima = Maxima(SIGNS[args.reduce], peaks.contiguous())
            if for_x:
                d_x = bound.kernels.maximum_gradient(bound.adjacency, x, shares, maxima)
        if args.weight is None or "weight" not in given.wanted:
            return {"x": d_x}
        d_weight = bound.kernels.weight_gradient(bound.adjacency, x, shares, maxima)
        return {"x": d_x, "weight": d_weight.view(args.weight.shape).to(args.weight.dtype)}

    def formula(self, args: Arguments) -> Outputs:
        return (spec.formula(args.x, args.edges, args.weight, self.size(args)[1], args.reduce),)

    def linear_inputs(self, args: Arguments, wanted: Sequence[str], *_: object) -> Sequence[str]:
        return () if args.reduce in SIGNS or "weight" in wanted else ("x",)


spmm = _Spmm()
