"""graphfuse::iterate, which carries every propagation on [N, D] matrices, and its gradient."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _checks, _torch
from ..._graph import cache, formats, snapshots
from ..._graph.edges import Edges
from ..._graph.groups import groups_of
from ..._graph.normalization import normalize
from ..._graph.options import Rule
from ..._memory import as_matrix
from ..._precision import compute_dtype, total_dtype
from ..library import Op, Outputs, differentiable_gradients
from ..norm.kernels import Known, NormOptions
from ..norm.ops import per_row
from . import passes, reference
from .recurrence import Recurrence
from .schedule import Schedule, check_pair
from .weight_gradient import WeightGradient

_PROBLEM = (
    "Tensor? weight, Tensor edges, Tensor? batch, Tensor? seed, SymInt batch_size, "
    "str? normalization, str loops, float fill, "
    "float[] coefficients, float? alpha, float beta, float repulsion, float dropout, "
    "float[]? every_step, str backend"
)


class Problem(NamedTuple):
    """The trailing arguments of both ops: a graph, its Rule, a Schedule, and any NormOptions."""

    weight: Tensor | None
    edges: Tensor
    batch: Tensor | None
    seed: Tensor | None
    batch_size: int
    rule: Rule
    schedule: Schedule
    every_step: NormOptions | None
    backend: str

    @staticmethod
    def of(inputs: Sequence[Any]) -> "Problem":
        weight, edges, batch, seed, batch_size, *settings, packed, backend = inputs[-15:]
        rule, schedule, options = Rule(*settings[:3]), Schedule(*settings[3:]), None
        if packed is not None and len(schedule.coefficients) > 1:
            options = NormOptions(packed[0], packed[1], packed[2], bool(packed[3]))
        return Problem(weight, edges, batch, seed, batch_size, rule, schedule, options, backend)


def bind(z: Tensor, *inputs: Any) -> Recurrence:
    """A call without `batch` or a seed gets the last call's Recurrence if all else is equal."""
    (weight, edges, batch, seed), num_nodes = inputs[-15:-11], z.shape[0]
    adjacency = cache.adjacency_in_op(edges, weight, (num_nodes, num_nodes))
    stream = _torch.stream_of(z.device) if z.is_cuda else None
    key = (z.dtype, stream, inputs[-11:]) if batch is seed is None else None
    if key and (last := adjacency.last_call) and last[0] == key:
        return last[1]
    *_, batch_size, rule, schedule, options, backend = Problem.of(inputs)
    matrix = normalize(backend, replace(adjacency, last_call=None), rule, compute_dtype(z.dtype))
    groups = groups_of(z, batch, batch_size)
    recurrence = Recurrence(backend, matrix, schedule, options, num_nodes, groups, seed)
    adjacency.last_call = key and (key, recurrence)
    return recurrence


def _check(z: Tensor, h: Tensor | None, *inputs: Any) -> None:
    _checks.features("x", z) if h is None else check_pair(z, h)
    if z.dim() != 2:
        raise ValueError(f"this program was traced on [N, D] features, got {list(z.shape)}")
    problem = Problem.of(inputs)
    formats.read_weighted(problem.edges, problem.weight)
    _checks.same_device("the graph", problem.edges, "the feature tensor", z)


def _iterate(
    recurrence: Recurrence, z: Tensor, h: Tensor | None, eps: float | None, keep: bool, *_: Any
) -> Outputs:
    z, h = as_matrix(z), None if h is None else as_matrix(h)
    if recurrence.every_step is None:
        return *passes.linear(recurrence, z, h, eps), None, None, None
    out, (states, norms) = passes.stepwise(recurrence, z, h, keep=keep)
    if not keep:
        return out, None, None, None, None
    moments, summaries = [norm.moments for norm in norms], [norm.summary for norm in norms]
    return out, None, states, torch.stack(moments), torch.stack(summaries)


def _iterate_fake(z: Tensor, h: Any, eps: float | None, keep: bool, *inputs: Any) -> Outputs:
    problem, moments = Problem.of(inputs), None if eps is None else per_row(z, 2)
    if not keep or problem.every_step is None:
        return z.new_empty(z.shape), moments, None, None, None
    steps = len(problem.schedule.coefficients) - 1
    summaries = z.new_empty(steps, problem.batch_size, 4, dtype=total_dtype(z.device))
    moments = z.new_empty(steps, 2, z.shape[0], dtype=compute_dtype(z.dtype))
    return z.new_empty(z.shape), None, z.new_empty(steps, *z.shape), moments, summaries


def _backward(
    recurrence: Recurrence, grad: Tensor, separate_h: bool, for_weight: bool, *inputs: Any
) -> Outputs:
    z, h, states, moments, summaries, weight = inputs[:6]
    z, h, grad = z if z is None else as_matrix(z), h if h is None else as_matrix(h), as_matrix(grad)
    options, history = recurrence.every_step, None
    if options is not None and states is not None and states.numel():
        known = [
            Known(options, recurrence.groups, *s) for s in zip(moments, summaries, strict=True)
        ]
        norms = [recurrence.norm_kernels.forward(grad, None, step) for step in known]
        history = passes.History(states, norms)
    elif z is not None and recurrence.steps:  # cheaper to run again than to hold until now
        _, history = passes.stepwise(recurrence, z, h, keep=True)
    collector = WeightGradient(recurrence) if for_weight else None
    d_z, d_h = passes.backward(recurrence, grad, separate_h, z, history, collector)
    return d_z, d_h, None if collector is None else collector.result().to(weight.dtype)


def _backward_fake(grad: Tensor, separate_h: bool, for_weight: bool, *inputs: Any) -> Outputs:
    like = grad, grad if separate_h else None, Problem.of(inputs).weight if for_weight else None
    return tuple(None if x is None else x.new_empty(x.shape) for x in like)


# Returns Z_K, its moments if `eps` is given (never with `every_step`), and with `every_step` and
# `keep` its History: the states, and each step's moments and summary.
#
# Inductor's CUDA graphs must leave these ops out. They copy an op's inputs, and only a wait for the
# device could tell which graph a copy of its edges belongs to.
iterate = Op(
    f"iterate(Tensor z, Tensor? h, float? eps, bool keep, {_PROBLEM}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    bind,
    _iterate,
    _iterate_fake,
    _check,
    _torch.NOT_CAPTURABLE,
)
iterate_backward = Op(
    "iterate_backward(Tensor grad, bool separate_h, bool for_weight, Tensor? z, Tensor? h, "
    f"Tensor? states, Tensor? moments, Tensor? summaries, {_PROBLEM}) -> (Tensor, Tensor, Tensor)",
    bind,
    _backward,
    _backward_fake,
    tags=_torch.NOT_CAPTURABLE,
)


def _formula(z: Tensor, h: Tensor | None, problem: Problem, scales: Any) -> Tensor:
    weight, edges, batch, _, batch_size, rule, schedule, options, _ = problem
    graph, h = Edges(edges, weight, rule=rule), z if h is None else h
    return reference.formula(z, h, graph, schedule, batch, batch_size, options, scales)


def _iterate_for_onnx(z: Tensor, h: Tensor | None, *inputs: Any) -> Outputs:
    problem = Problem.of(inputs)

    def scales(_: int) -> Tensor:
        entries = z.new_ones(problem.edges.shape[1] + z.shape[0])
        return torch.dropout(entries, problem.schedule.dropout, train=True)

    return _formula(z, h, problem, None if problem.seed is None else scales), *[None] * 4


def _save_iterate(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    z, h, _, keep, weight, edges, batch, seed, *ctx.settings = inputs
    ctx.separate_h, ctx.for_weight = h is not None, weight is not None and weight.requires_grad
    is_normed = inputs[-2] is not None and Problem.of(inputs).every_step is not None
    ctx.is_linear = not (ctx.for_weight or is_normed)
    # The inputs serve weights' gradients and second derivatives, neither of which spans ranks.
    first = (None, None) if ctx.is_linear or (ctx.binding and ctx.binding.spans_ranks) else (z, h)
    history = outputs[2:] if is_normed and keep else (None, None, None)
    ctx.save_for_backward(*first, *history, weight, edges, batch, seed)
    if ctx.binding is None and type(edges) is Tensor:  # the user's graph may be gone by backward
        ctx.held = snapshots.structure_of(edges, (z.shape[0], z.shape[0]))


def _differentiate_iterate(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    *tensors, edges, batch, seed = ctx.saved_tensors
    # Saved-tensor hooks may hand back a copy of the edges, which has no layout.
    inputs = (*tensors, ctx.held.edges if ctx.held else edges, batch, seed, *ctx.settings)
    if torch.is_grad_enabled() and not ctx.is_linear:
        z, h, problem = *inputs[:2], Problem.of(inputs)

        def dropout_scales(step: int) -> Tensor:
            with torch.no_grad():
                return torch.cat((ctx.binding or bind(z, *inputs)).dropout_scales(step))

        def formula(z: Tensor, h: Tensor | None, weight: Tensor | None) -> Tensor:
            scales = None if seed is None or len(z) == 0 else dropout_scales
            return _formula(z, h, problem._replace(weight=weight), scales)

        d_z, d_h, d_weight = differentiable_gradients(formula, [z, h, problem.weight], grad)
    else:
        wanted = ctx.separate_h, ctx.for_weight
        d_z, d_h, d_weight = iterate_backward(grad, *wanted, *inputs, binding=ctx.binding)
    return d_z, d_h if ctx.separate_h else None, d_weight if ctx.for_weight else None


def _save_adjoint(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    _, ctx.separate_h, _, z, _, _, _, _, weight, edges, batch, seed, *ctx.settings = inputs
    ctx.is_linear = z is None
    ctx.save_for_backward(weight, edges, batch, seed)


def _differentiate_adjoint(ctx: Any, z: Any, h: Any) -> Sequence[Tensor | None]:
    """The adjoint of a linear iteration's adjoint is the iteration itself."""
    if not ctx.is_linear:
        raise RuntimeError("graphfuse::iterate_backward is differentiable only where it is linear")
    if ctx.separate_h:
        z, h = (torch.zeros_like(h if z is None else z) if x is None else x for x in (z, h))
    problem = (*ctx.saved_tensors, *ctx.settings)
    out = iterate(z, h if ctx.separate_h else None, None, False, *problem, binding=ctx.binding)[0]
    return out, None, None, None


iterate.define_gradient(_save_iterate, _differentiate_iterate, inputs=(0, 1, 4))
iterate.define_for_onnx(_iterate_for_onnx)
iterate_backward.define_gradient(
    _save_adjoint, _differentiate_adjoint, inputs=(0, 3, 4, 8), outputs=2
)
