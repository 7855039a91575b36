"""graphfuse::iterate, which carries every propagation on [N, D] matrices."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import checks, compat
from ..._core.library import Outputs
from ..._core.tensors import as_matrix, compute_dtype, total_dtype
from ..._graph.groups import ONE_GROUP, groups_of
from ..._graph.options import Loops, Rule
from ..._graph.structure import Edges, Layout, Size
from ..across_ranks import Iteration
from ..base import Backward, Gradients, GraphOp
from ..dropout.spec import draw_seed
from ..norm.op import per_row
from ..norm.spec import Known, NormOptions
from . import passes, spec
from .recurrence import Recurrence, recurrence_on
from .spec import Schedule
from .weight_gradient import WeightGradient


class Arguments(NamedTuple):
    z: Tensor
    h: Tensor | None  # None stands for z
    eps: float | None  # if given, the moments of the result are wanted too
    keep: bool  # whether `every_step` returns its History
    weight: Tensor | None
    edges: Tensor
    batch: Tensor | None
    seed: Tensor | None  # of the edge dropout
    batch_size: int
    normalization: str | None
    loops: Loops
    fill: float
    coefficients: Sequence[float]
    alpha: float | None
    beta: float
    repulsion: float
    dropout: float
    every_step: Sequence[float] | None  # the NormOptions of a ResNorm after every step
    backend: str

    @property
    def rule(self) -> Rule:
        return Rule(self.normalization, self.loops, self.fill)

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.coefficients, self.alpha, self.beta, self.repulsion, self.dropout)

    @property
    def norm(self) -> NormOptions | None:
        if self.every_step is None or len(self.coefficients) == 1:
            return None
        e, gamma, eps, shift = self.every_step
        return NormOptions(e, gamma, eps, bool(shift))


class _Iterate(GraphOp[Arguments, Recurrence]):
    """Returns Z_K and its moments; and a History, as the states, their moments and summaries."""

    name, signature, inputs = "iterate", Arguments, ("z", "h", "weight")
    num_outputs, num_kept = 5, 3

    def size(self, args: Arguments) -> Size:
        return args.z.shape[0], args.z.shape[0]

    def bind(self, args: Arguments, layout: Layout) -> Recurrence:
        groups = ONE_GROUP if args.batch is None else groups_of(args.z, args.batch, args.batch_size)
        settings = args.backend, args.rule, args.schedule, args.norm, groups, args.seed
        return recurrence_on(self.adjacency(args, layout), args.z, *settings)

    def check(self, args: Arguments) -> None:
        z = args.z
        checks.features("x", z) if args.h is None else check_pair(z, args.h)
        if z.dim() != 2:
            raise ValueError(f"this program was traced on [N, D] features, got {list(z.shape)}")
        self.check_graph(z, args.edges, args.weight)

    def fake(self, args: Arguments) -> Outputs:
        z, steps = args.z, len(args.coefficients) - 1
        out = z.new_empty(z.shape)
        if not args.keep or args.norm is None:
            return out, None if args.eps is None else per_row(z, 2), None, None, None
        moments = z.new_empty(steps, 2, z.shape[0], dtype=compute_dtype(z.dtype))
        summaries = z.new_empty(steps, args.batch_size, 4, dtype=total_dtype(z.device))
        return out, None, z.new_empty(steps, *z.shape), moments, summaries

    def forward(self, bound: Recurrence, args: Arguments) -> Outputs:
        z, h, eps = as_matrix(args.z), None if args.h is None else as_matrix(args.h), args.eps
        keep = args.keep and bound.every_step is not None
        if h is None and bound.is_polynomial:
            return *bound.iterate(z, False, eps), None, None, None
        if bound.steps == 0:
            out = z * args.coefficients[0]
        else:
            out, (states, norms) = passes.stepwise(bound, z, h, keep=keep)
        if not keep:
            moments_of_out = None if eps is None else bound.norm_kernels.moments(out, eps)
            return out, moments_of_out, None, None, None
        moments, summaries = [norm.moments for norm in norms], [norm.summary for norm in norms]
        return out, None, states, torch.stack(moments), torch.stack(summaries)

    def backward(self, bound: Recurrence, args: Arguments, given: Backward) -> Gradients:
        grad, learns = as_matrix(given.grad), "weight" in given.wanted
        if args.h is None and bound.is_polynomial and not learns:
            return {"z": bound.iterate(grad, True, None)[0]}
        (states, moments, summaries), options, history = given.kept, bound.every_step, None
        z = as_matrix(args.z) if learns or (options and states is None) else None
        if options and states is not None and moments is not None and summaries is not None:
            pairs = zip(moments, summaries, strict=True)
            known = (Known(options, bound.groups, *pair) for pair in pairs)
            norms = [bound.norm_kernels.forward(grad, None, one) for one in known]
            history = passes.History(states, norms)
        elif z is not None and bound.steps:  # running again is cheaper than holding the states
            h = None if args.h is None else as_matrix(args.h)
            _, history = passes.stepwise(bound, z, h, keep=True)
        collector = WeightGradient(bound) if learns else None
        d_z, d_h = passes.backward(bound, grad, args.h is not None, z, history, collector)
        d_weight = None if collector is None else collector.result(args.weight)
        return {"z": d_z, "h": d_h, "weight": d_weight}

    def formula(self, args: Arguments) -> Outputs:
        z, h = args.z, args.z if args.h is None else args.h
        graph = Edges(args.edges, args.weight, rule=args.rule)
        groups = args.batch, args.batch_size
        return (spec.formula(z, h, graph, args.schedule, *groups, args.norm, args.seed),)

    def linear_inputs(
        self, args: Arguments, wanted: Sequence[str], bound: Recurrence | None
    ) -> Sequence[str]:
        # With a History only second derivatives would read z, and those never span ranks.
        is_unread = args.norm is None or (bound is not None and bound.spans_ranks)
        return ("z", "h") if is_unread and "weight" not in wanted else ()


iterate = _Iterate()


def iteration(
    backend: str,
    z: Tensor,
    graph: Edges,
    schedule: Schedule,
    batch: Tensor | None,
    batch_size: int,
    every_step: NormOptions | None,
    seed: Tensor | None = None,
    bound: Recurrence | None = None,
) -> Iteration:
    """`iterate` with all but its first three arguments filled in, for features like z."""
    seed = draw_seed(z) if seed is None and schedule.dropout else seed
    keep = every_step is not None and compat.tracks_gradients(z, graph.weight)
    norm = None if every_step is None else [float(value) for value in every_step]
    problem = graph.weight, graph.pairs, batch, seed, batch_size, *graph.rule, *schedule, norm
    return lambda z, h, eps: iterate(
        Arguments(z, h, eps, keep, *problem, backend), graph.layout, bound
    )


def check_pair(z: Tensor, h: Tensor) -> None:
    checks.features("z", z)
    checks.features("h", h)
    if z.dtype != h.dtype:
        raise TypeError(f"z and h must have one dtype, got {z.dtype} and {h.dtype}; convert one")
    if z.shape != h.shape:
        raise ValueError(f"z and h must have one shape, got {list(z.shape)} and {list(h.shape)}")
    checks.same_device("h", h, "z", z)
