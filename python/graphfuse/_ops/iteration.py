"""graphfuse::iterate, which carries every propagation, on [N, D] matrices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _checks, _formulas
from .._algorithms import iteration as algorithm
from .._algorithms.recurrence import Recurrence, Schedule
from .._algorithms.weight_gradient import WeightGradient
from .._graph import cache, snapshots
from .._graph.normalization import Loops, Rule, normalize
from .._graph.view import GraphView
from .._memory import as_matrix
from .._primitives import Adjacency, Norm, NormOptions, compute_dtype, total_dtype
from .library import Op, backend_on, differentiable_gradients
from .norm import per_row

_PROBLEM = (
    "Tensor? weight, Tensor edges, Tensor? batch, Tensor? seed, SymInt batch_size, "
    "str? normalization, str loops, float fill, "
    "float[] coefficients, float? alpha, float beta, float repulsion, float dropout, "
    "float[]? every_step, str backend"
)


class Problem(NamedTuple):
    """The trailing arguments of both ops: a graph, its Rule, and a Schedule."""

    weight: Tensor | None
    edges: Tensor
    batch: Tensor | None
    seed: Tensor | None
    batch_size: int
    normalization: str | None
    loops: Loops
    fill: float
    coefficients: Sequence[float]
    alpha: float | None
    beta: float
    repulsion: float
    dropout: float
    every_step: Sequence[float] | None  # NormOptions
    backend: str

    def rule(self) -> Rule:
        return Rule(self.normalization, self.loops, self.fill)

    def schedule(self) -> Schedule:
        return Schedule(self.coefficients, self.alpha, self.beta, self.repulsion, self.dropout)

    def norm(self) -> NormOptions | None:
        if self.every_step is None or len(self.coefficients) == 1:
            return None
        e, gamma, eps, shift = self.every_step
        return NormOptions(e, gamma, eps, bool(shift))

    def recurrence(self, z: Tensor) -> Recurrence:
        backend, num_nodes = backend_on(self.backend, z), len(z)
        _checks.same_device("the graph", self.edges, "the feature tensor", z)
        adjacency = cache.adjacency_in_op(self.edges, self.weight, num_nodes)
        matrix = normalize(backend, adjacency, self.rule(), compute_dtype(z.dtype))
        groups = _checks.groups(z, self.batch, self.batch_size)
        return Recurrence(backend, matrix, self.schedule(), num_nodes, groups, self.seed)


_TENSORS = Problem._fields.index("batch_size")


def _empty_history(z: Tensor, problem: Problem, keep: bool) -> tuple[Tensor, ...]:
    steps = len(problem.coefficients) - 1 if keep and problem.norm() else 0
    return (
        z.new_empty(steps, *z.shape),
        z.new_empty(steps, 2, z.shape[0], dtype=compute_dtype(z.dtype)),
        z.new_empty(steps, problem.batch_size, 4, dtype=total_dtype(z.device)),
    )


def _iterate_fake(
    z: Tensor, h: Tensor | None, eps: float | None, keep: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    moments = per_row(z, 0 if eps is None else 2)
    return z.new_empty(z.shape), moments, *_empty_history(z, Problem(*arguments), keep)


def _iterate(
    z: Tensor, h: Tensor | None, eps: float | None, keep: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    if z.numel() == 0:
        return _iterate_fake(z, h, eps, keep, *arguments)
    _checks.op_matrices(z, h)
    problem = Problem(*arguments)
    recurrence, options = problem.recurrence(z), problem.norm()
    z, h = as_matrix(z), None if h is None else as_matrix(h)
    moments = history = None
    if options is None:
        out, moments, _ = algorithm.linear(recurrence, z, h, eps)
    else:
        out, history = algorithm.stepwise(recurrence, z, h, options, keep=keep)
    moments = per_row(z, 0) if moments is None else moments
    if history is None:
        return out, moments, *_empty_history(z, problem, keep=False)
    step_moments = torch.stack([norm.moments for norm in history.norms])
    summaries = torch.stack([norm.summary for norm in history.norms])
    return out, moments, history.states, step_moments, summaries


def _backward_fake(
    grad: Tensor, separate_h: bool, for_weight: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    weight = Problem(*arguments[-len(Problem._fields) :]).weight
    d_weight = weight.new_empty(weight.shape) if for_weight and weight is not None else None
    d_h = grad.new_empty(grad.shape if separate_h else 0)
    return grad.new_empty(grad.shape), d_h, grad.new_empty(0) if d_weight is None else d_weight


def _backward(
    grad: Tensor,
    separate_h: bool,
    for_weight: bool,
    z: Tensor | None,
    h: Tensor | None,
    states: Tensor | None,
    moments: Tensor,
    summaries: Tensor,
    *arguments: Any,
) -> tuple[Tensor, ...]:
    if grad.numel() == 0:
        outputs = _backward_fake(grad, separate_h, for_weight, *arguments)
        return tuple(output.zero_() for output in outputs)
    problem = Problem(*arguments)
    recurrence, options = problem.recurrence(grad), problem.norm()
    z, h = (None if x is None else as_matrix(x) for x in (z, h))
    history = None
    if options is not None and states is not None and len(states):
        steps = zip(moments, summaries, strict=True)
        history = algorithm.History(states, [Norm(options, recurrence.groups, *s) for s in steps])
    elif z is not None and recurrence.steps:  # cheaper to run again than to hold until now
        _, history = algorithm.stepwise(recurrence, z, h, options, keep=True)
    collector = WeightGradient(recurrence) if for_weight else None
    d_z, d_h = algorithm.backward(
        recurrence,
        as_matrix(grad),
        separate_h=separate_h,
        first=z,
        history=history,
        weight_gradient=collector,
    )
    d_weight = grad.new_empty(0)
    if collector is not None and problem.weight is not None:
        d_weight = collector.result().to(problem.weight.dtype)
    return d_z, grad.new_empty(0) if d_h is None else d_h, d_weight


# Returns Z_K, its moments if `eps` is given (never with `every_step`), and with `every_step` and
# `keep` the three parts of its History. A compiler's CUDA graphs would hand these ops copies of
# the edges, which can be recognised only by waiting for the device.
iterate = Op(
    f"iterate(Tensor z, Tensor? h, float? eps, bool keep, {_PROBLEM}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _iterate,
    _iterate_fake,
    capturable=False,
)
iterate_backward = Op(
    "iterate_backward(Tensor grad, bool separate_h, bool for_weight, Tensor? z, Tensor? h, "
    f"Tensor? states, Tensor? moments, Tensor? summaries, {_PROBLEM}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _backward_fake,
    capturable=False,
)


def _save_problem(ctx: Any, problem: Problem, num_nodes: int, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*problem[:_TENSORS], *tensors)
    ctx.settings = problem[_TENSORS:]
    is_real = type(problem.edges) is Tensor
    if is_real and (structure := snapshots.find_structure(problem.edges, num_nodes)):
        # The user's graph may be gone by backward; its layout stays.
        ctx.held = snapshots.find_adjacency(structure, problem.weight) or Adjacency(structure)


def _load_problem(ctx: Any) -> tuple[Problem, Sequence[Any]]:
    saved = ctx.saved_tensors
    weight, edges, *others = saved[:_TENSORS]
    if ctx.held is not None:  # saved-tensor hooks may hand back copies, which have no layout
        edges = ctx.held.structure.edges
        if ctx.held.weight is not None and not torch.is_grad_enabled():
            weight = ctx.held.weight
    return Problem(weight, edges, *others, *ctx.settings), saved[_TENSORS:]


def _save_iterate(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    (z, h, _, _), problem = inputs[:4], Problem(*inputs[4:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.separate_h = h is not None
    ctx.for_weight = problem.weight is not None and problem.weight.requires_grad
    ctx.is_linear = not ctx.for_weight and problem.norm() is None
    _save_problem(ctx, problem, z.shape[0], *([None] * 5 if ctx.is_linear else (z, h, *output[2:])))


def _differentiate_iterate(ctx: Any, grad: Tensor, *_: Any) -> Sequence[Tensor | None]:
    problem, saved = _load_problem(ctx)
    if torch.is_grad_enabled() and not ctx.is_linear:
        d_z, d_h, d_weight = differentiable_gradients(
            lambda z, h, weight: _formula(z, h, problem._replace(weight=weight)),
            [*saved[:2], problem.weight],
            grad,
        )
    else:
        d_z, d_h, d_weight = iterate_backward(
            grad, ctx.separate_h, ctx.for_weight, *saved, *problem
        )
    return d_z, d_h if ctx.separate_h else None, None, None, d_weight if ctx.for_weight else None


def _formula(z: Tensor, h: Tensor | None, problem: Problem) -> Tensor:
    def dropout_scales(step: int) -> Tensor:
        with torch.no_grad():
            return torch.cat(problem.recurrence(z).dropout_scales(step) or ())

    return _formulas.iterate(
        z,
        z if h is None else h,
        GraphView(problem.edges, problem.weight, problem.rule()),
        problem.schedule(),
        problem.batch,
        problem.batch_size,
        problem.norm(),
        None if problem.seed is None or len(z) == 0 else dropout_scales,
    )


def _save_adjoint(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.separate_h, ctx.is_linear = inputs[1], inputs[3] is None
    _save_problem(ctx, Problem(*inputs[-len(Problem._fields) :]), inputs[0].shape[0])


def _differentiate_adjoint(ctx: Any, z: Tensor | None, h: Tensor | None, _: Any) -> list[Tensor]:
    """The adjoint of a linear iteration's adjoint is the iteration itself."""
    if not ctx.is_linear:
        raise RuntimeError("graphfuse::iterate_backward is differentiable only where it is linear")
    if ctx.separate_h:
        zeros = torch.zeros_like(h if z is None else z)  # type: ignore[arg-type]
        z, h = (zeros if x is None else x for x in (z, h))
    return [iterate(z, h if ctx.separate_h else None, None, False, *_load_problem(ctx)[0])[0]]


iterate.define_gradient(_save_iterate, _differentiate_iterate)
iterate_backward.define_gradient(_save_adjoint, _differentiate_adjoint)
