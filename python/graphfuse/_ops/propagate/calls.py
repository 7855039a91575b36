"""From checked arguments to op calls, for the functions, the module and the PyG layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _backends, _torch
from ..._graph import intake
from ..._graph.edges import Edges
from ..._graph.options import Normalization, Options, SelfLoops
from ..._precision import compute_dtype, state_dtype
from ..dropout.kernels import NO_EPILOGUE, Epilogue
from ..dropout.mask import at_step, draw_seed
from ..norm import functions as resnorm
from ..norm.kernels import NormOptions
from . import ops
from .arguments import read_graph
from .polynomial import polynomial
from .schedule import Schedule, check_every_step

Run = Callable[[Tensor, Tensor | None, float | None], Sequence[Tensor]]  # as `ops.iterate` begins
_WORTH_A_CALL = 100_000  # elements, from which a matrix costs far more than the call on it


class Sharded:
    """What the calls here need of `graphfuse.distributed.ShardedGraph`, which they never import."""

    _group: Any
    _options: Options
    _runner: Callable[..., Run]
    _spmm: Callable[..., Tensor]


def graph_for(
    x: Tensor,
    graph: object,
    edge_weight: Tensor | None = None,
    normalization: Normalization = ...,
    self_loops: SelfLoops = ...,
) -> Edges | Sharded:
    if not isinstance(graph, Sharded):
        return read_graph(intake.laid_out, x, graph, edge_weight, normalization, self_loops)
    if edge_weight is not None:
        raise ValueError("edge_weight was given beside a ShardedGraph; build the graph with it")
    for name, asked in (("normalization", normalization), ("self_loops", self_loops)):
        if asked is not ... and asked != getattr(graph, name):
            raise ValueError(
                f"got {name}={asked!r}, but a ShardedGraph keeps its own, "
                f"{getattr(graph, name)!r}; build the graph with {name}={asked!r}"
            )
    return graph


@_torch.untraced_on_old_torch
def apply(
    z: Tensor,
    graph: Edges | Sharded,
    schedule: Schedule,
    batch: Tensor | None = None,
    batch_size: int = 1,
    *,
    h: Tensor | None = None,
    seed: Tensor | None = None,
    norm: NormOptions | None = None,
    every_step: bool = False,
    fixed: Tensor | None = None,
    group: Any = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> tuple[Tensor, Tensor | None]:
    """Z_K of `schedule`, with `norm` after the last step or after `every_step`.

    `seed` is that of the edge dropout, and by default a new one.
    After the last step, it also returns the summary, and takes `resnorm.apply`'s last keywords.
    """
    storage, inner, last = z.dtype, norm if every_step else None, None if every_step else norm
    if inner is not None and z.dim() > 2 and isinstance(graph, Edges) and _is_small(z):
        return _every_step_together(z, graph, schedule, batch, batch_size, inner), None
    if isinstance(graph, Sharded):
        is_stepwise, group = True, graph._group
        run = graph._runner(z, h, schedule, batch, inner)
    else:
        repels_by_graph = batch is not None and schedule.repels()
        is_stepwise = graph.learns_weight() or schedule.dropout > 0 or repels_by_graph
        run = runner(z, graph, schedule, batch, batch_size, inner, seed)
    stores = len(schedule.coefficients) - 1 if is_stepwise else 1
    if (dtype := state_dtype(storage, stores=stores, normalized=norm is not None)) != storage:
        z = z.to(dtype)

    moments = summary = None
    if z.dim() == 2:
        out, moments, *_ = run(z, h, None if last is None else last.eps)
    elif every_step and 0 not in z.shape[:-2]:  # each leading index has statistics of its own
        out = torch.stack([run(one, None, None)[0] for one in z.flatten(0, -3)]).view(z.shape)
    else:  # [B, N, D] runs as [N, B * D], since no step mixes columns
        z, h = z.movedim(-2, 0), None if h is None else h.movedim(-2, 0).flatten(1)
        out = run(z.flatten(1), h, None)[0].view(z.shape).movedim(0, -2).contiguous()
    if last is not None:
        options = {"known": moments, "fixed": fixed, "group": group, "epilogue": epilogue}
        out, summary = resnorm.apply(out, last, batch, batch_size, **options)
    return out if dtype == storage else out.to(storage), summary


def step_by_step(
    h: Tensor,
    graph: Edges | Sharded,
    schedule: Schedule,
    batch: Tensor | None,
    batch_size: int,
    after_each: Callable[[Tensor], Tensor],
) -> Tensor:
    """GCN+ with a call for each step. It drops the same edges as one call would."""
    if (steps := len(schedule.coefficients) - 1) == 0:
        return apply(h, graph, schedule, batch, batch_size)[0]
    z, one, first = h, schedule._replace(coefficients=[1.0, 1.0]), _draw_seed(h, schedule)
    for step in range(steps):
        seed = None if first is None else at_step(first, step)
        z = after_each(apply(z, graph, one, batch, batch_size, h=h, seed=seed)[0])
    return z


def _is_small(z: Tensor) -> bool:
    return 0 not in z.shape and not _torch.surely(z.shape[-2] * z.shape[-1] >= _WORTH_A_CALL)


def _every_step_together(
    z: Tensor,
    graph: Edges,
    schedule: Schedule,
    batch: Tensor | None,
    batch_size: int,
    norm: NormOptions,
) -> Tensor:
    """[B, N, D] takes each step as [N, B * D], and each ResNorm as [N * B, D] in B groups."""
    check_every_step(z)
    h = z.to(compute_dtype(z.dtype)).flatten(0, -3).transpose(0, 1)
    nodes, copies, width = h.shape
    ids = torch.arange(copies, device=z.device).expand(nodes, copies) * batch_size
    ids = (ids if batch is None else ids + batch[:, None]).flatten()

    def normalize(z: Tensor) -> Tensor:
        return resnorm.apply(z.view(-1, width), norm, ids, copies * batch_size)[0].view(z.shape)

    out = step_by_step(h.flatten(1), graph, schedule, batch, batch_size, normalize)
    return out.view(h.shape).transpose(0, 1).contiguous().view(z.shape).to(z.dtype)


@_torch.untraced_on_old_torch
def apply_filter(x: Tensor, graph: Edges, coefficients: Tensor) -> Tensor:
    """sum_k coefficients[k] P^k x, for coefficients [K + 1, 1] or [K + 1, D]."""
    rest = (coefficients, graph.weight, graph.pairs, *graph.rule, _backends.name_for(x.device))
    if x.dim() == 2:
        return polynomial(x, *rest)[0]
    x = x.movedim(-2, 0)
    return polynomial(x.flatten(1), *rest)[0].view(x.shape).movedim(0, -2).contiguous()


def _draw_seed(z: Tensor, schedule: Schedule) -> Tensor | None:
    return draw_seed(z) if schedule.dropout else None


def runner(
    z: Tensor,
    graph: Edges,
    schedule: Schedule,
    batch: Tensor | None,
    batch_size: int,
    every_step: NormOptions | None,
    seed: Tensor | None = None,
) -> Callable[..., Sequence[Tensor]]:
    """`ops.iterate` with all but its first three arguments filled in."""
    schedule.check_normalization(graph.rule.normalization)
    seed = _draw_seed(z, schedule) if seed is None else seed
    keep, packed = False, None
    if every_step is not None:
        check_every_step(z)
        packed = [every_step.e, every_step.gamma, every_step.eps, float(every_step.shift)]
        # torch.jit.trace runs the call again under no_grad, and wants the same op both times.
        is_tracked = torch.is_grad_enabled() and not torch.jit.is_tracing()
        keep = is_tracked and (z.requires_grad or graph.learns_weight())
    backend = _backends.name_for(z.device)
    problem = (graph.weight, graph.pairs, batch, seed, batch_size, *graph.rule, *schedule, packed)
    return lambda z, h, eps, **binding: ops.iterate(z, h, eps, keep, *problem, backend, **binding)
