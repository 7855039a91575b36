"""graphfuse::moments and graphfuse::resnorm, on x of shape [..., N, D].

ResNorm makes three passes over a matrix forward and five backward.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.library import Outputs
from ..._core.tensors import as_matrix, compute_dtype, empty, total_dtype
from ..._graph.groups import Groups, groups_of
from ..base import Backward, Binding, Gradients, Op
from ..dropout.spec import Epilogue
from . import spec
from .spec import Grad, Known, Norm, NormKernels, NormOptions, norm_kernels


def per_row(x: Tensor, count: int) -> Tensor:
    """An empty [count, rows of x] table."""
    return x.new_empty(count, math.prod(x.shape[:-1]), dtype=compute_dtype(x.dtype))


class MomentsArguments(NamedTuple):
    x: Tensor
    eps: float
    backend: str


class _Moments(Op[MomentsArguments, Binding]):
    name, signature, num_kept = "moments", MomentsArguments, 1

    def check(self, args: MomentsArguments) -> None:
        checks.features("x", args.x)

    def fake(self, args: MomentsArguments) -> Outputs:
        return (per_row(args.x, 2),)

    def forward(self, bound: Binding, args: MomentsArguments) -> Outputs:
        return (norm_kernels[args.backend].moments(as_matrix(args.x), args.eps),)

    def backward(self, bound: Binding, args: MomentsArguments, given: Backward) -> Gradients:
        """dx = d_mean / D + d_nstd * (x - mean) / (D * nstd)."""
        kernels, rows, out = norm_kernels[args.backend], as_matrix(args.x), empty(args.x)
        (moments,), (d_mean, d_nstd) = given.kept, given.grad / rows.shape[1]
        assert moments is not None
        slope = (d_nstd / moments[1]).masked_fill_(d_nstd == 0, 0)  # nstd may be 0 with eps = 0
        leftover = kernels.row_dots(rows, rows, moments)[2] / rows.shape[1]
        kernels.affine(rows, torch.stack([moments[0], slope, d_mean - slope * leftover]), out)
        return {"x": out}

    def formula(self, args: MomentsArguments) -> Outputs:
        return (torch.stack(spec.moments(args.x, args.eps)).flatten(1),)


class Arguments(NamedTuple):
    x: Tensor
    known: Tensor | None  # the moments of x, if an earlier kernel took them
    fixed: Tensor | None  # (avg, max), in place of the summary of every group
    batch: Tensor | None
    batch_size: int
    e: float
    gamma: float
    eps: float
    shift: bool
    backend: str
    activation: str | None = None
    dropout: float = 0.0
    seed: Tensor | None = None


@dataclass
class Bound(Binding):
    kernels: NormKernels
    groups: Groups
    options: NormOptions
    epilogue: Epilogue
    spans_ranks: bool = False


def _settings(args: Arguments) -> tuple[NormOptions, Epilogue]:
    options = NormOptions(args.e, args.gamma, args.eps, args.shift)
    return options, Epilogue(args.activation, args.dropout, args.seed)


class _ResNorm(Op[Arguments, Bound]):
    """Returns the result, the moments if they were not known, and a Norm's summary and affine."""

    name, signature = "resnorm", Arguments
    num_outputs, num_kept = 4, 3

    def bind(self, args: Arguments, layout: object) -> Bound:
        groups = groups_of(args.x, args.batch, args.batch_size)
        return Bound(norm_kernels[args.backend], groups, *_settings(args))

    def check(self, args: Arguments) -> None:
        checks.features("x", args.x)

    def fake(self, args: Arguments) -> Outputs:
        x, num_groups = args.x, math.prod(args.x.shape[:-2]) * args.batch_size
        summary = x.new_empty(num_groups, 4, dtype=total_dtype(x.device))
        moments = per_row(x, 2) if args.known is None else None
        return x.new_empty(x.shape), moments, summary, per_row(x, 3)

    def forward(self, bound: Bound, args: Arguments) -> Outputs:
        x, out, summary = args.x, empty(args.x), None
        if args.fixed is not None:
            summary = x.new_ones(bound.groups.size, 4, dtype=total_dtype(x.device))
            summary[:, :2] = args.fixed
        known = Known(bound.options, bound.groups, args.known, summary, bound.epilogue)
        norm = bound.kernels.forward(as_matrix(x), out, known)
        return out, norm.moments if args.known is None else None, norm.summary, norm.affine

    def backward(self, bound: Bound, args: Arguments, given: Backward) -> Gradients:
        (moments, summary, affine), out = given.kept, empty(args.x)
        moments = args.known if moments is None else moments
        assert moments is not None and summary is not None and affine is not None  # noqa: PT018
        norm = Norm(bound.options, bound.groups, moments, summary, affine, bound.epilogue)
        shared = None if args.fixed is None else summary.new_zeros(bound.groups.size, 2)
        bound.kernels.backward(
            norm, Grad(as_matrix(given.grad), as_matrix(args.x), out, None, shared)
        )
        return {"x": out}

    def formula(self, args: Arguments) -> Outputs:
        options, epilogue = _settings(args)
        return (spec.formula(args.x, args.batch, args.batch_size, options, args.fixed, epilogue),)


moments, resnorm = _Moments(), _ResNorm()
