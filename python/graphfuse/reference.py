"""The six functions in plain PyTorch: the specification that the kernels are tested against.

Each has the signature of its fused twin. From a Graph they take only the edges as given, and they
keep an E x D tensor per step, so they suit small graphs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, _formulas
from ._algorithms.recurrence import Schedule
from ._graph import formats, view
from ._primitives import NormOptions, compute_dtype

__all__ = ["gcn_plus", "gcn_plus_resnorm", "gcn_plus_step", "node_stats", "propagate", "resnorm"]


def node_stats(x: Tensor, *, eps: float = 1e-5) -> tuple[Tensor, Tensor]:
    """See `graphfuse.node_stats`."""
    _checks.features("x", x)
    mean, nstd = _formulas.node_stats(x, _checks.non_negative("eps", eps))
    return mean[..., 0].to(x.dtype), nstd[..., 0].to(x.dtype)


def resnorm(
    x: Tensor,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    *,
    e: float = 0.1,
    gamma: float = 0.5,
    eps: float = 1e-5,
    shift: bool = True,
) -> Tensor:
    """See `graphfuse.resnorm`."""
    _checks.features("x", x)
    options = _checks.norm_options(e, gamma, eps, shift)
    return _formulas.resnorm(x, batch, _batch_size(x, batch, batch_size), options)


def gcn_plus_step(
    z: Tensor,
    h: Tensor,
    graph: Any,
    *,
    alpha: float = 9.0,
    beta: float = 0.0,
    repulsion: float | None = None,
) -> Tensor:
    """See `graphfuse.gcn_plus_step`."""
    _checks.step_features(z, h)
    return _iterate(z, h, graph, Schedule.gcn_plus(1, alpha, beta, repulsion))


def gcn_plus(
    h: Tensor,
    graph: Any,
    *,
    K: int,
    alpha: float = 9.0,
    beta: float = 0.0,
    repulsion: float | None = None,
    batch: Tensor | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """See `graphfuse.gcn_plus`."""
    _checks.features("h", h)
    return _iterate(h, h, graph, Schedule.gcn_plus(K, alpha, beta, repulsion), batch, batch_size)


def gcn_plus_resnorm(
    h: Tensor,
    graph: Any,
    *,
    K: int,
    alpha: float = 9.0,
    beta: float = 0.0,
    repulsion: float | None = None,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    e: float = 0.1,
    gamma: float = 0.5,
    eps: float = 1e-5,
    shift: bool = True,
    every_step: bool = False,
) -> Tensor:
    """See `graphfuse.gcn_plus_resnorm`."""
    _checks.features("h", h)
    options = _checks.norm_options(e, gamma, eps, shift)
    schedule = Schedule.gcn_plus(K, alpha, beta, repulsion)
    if every_step:
        _checks.every_step_width(h)
        return _iterate(h, h, graph, schedule, batch, batch_size, options)
    wide = h.to(compute_dtype(h.dtype))
    z = _iterate(wide, wide, graph, schedule, batch, batch_size)
    return _formulas.resnorm(z, batch, _batch_size(h, batch, batch_size), options).to(h.dtype)


def propagate(x: Tensor, graph: Any, coefficients: Sequence[float] = (0.0, 1.0)) -> Tensor:
    """See `graphfuse.propagate`."""
    _checks.features("x", x)
    return _iterate(x, x, graph, Schedule.polynomial(coefficients))


def _batch_size(x: Tensor, batch: Tensor | None, batch_size: int | None) -> int:
    batch_size = _checks.batch_count(x, batch, batch_size)
    if not torch.compiler.is_compiling():
        _checks.groups(x, batch, batch_size)
    return batch_size


def _iterate(
    z: Tensor,
    h: Tensor,
    graph: Any,
    schedule: Schedule,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    norm: NormOptions | None = None,
) -> Tensor:
    edges = view.as_given(z, graph)
    schedule.check_normalization(edges.rule.normalization)
    batch_size = _batch_size(z, batch, batch_size)
    if not torch.compiler.is_compiling():
        formats.checked_num_nodes(edges.edges, z.shape[-2])
        largest = z.shape[-2] if batch is None else int(batch.bincount(minlength=1).max())
        _checks.beta_bound(schedule.beta, largest)
    return _formulas.iterate(z, h, edges, schedule, batch, batch_size, norm)
