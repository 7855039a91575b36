"""The algorithms under autograd. Ops cannot carry a process group, so these are Functions."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _backends, _checks
from .._algorithms import iteration, norm
from .._algorithms.recurrence import Recurrence, Schedule
from .._memory import as_matrix
from .._primitives import Backend, Groups, Norm, NormOptions, compute_dtype
from ._backend import AcrossRanks, OnShard
from ._ranks import Ranks
from ._shard import Shard


def _with_phantom(x: Tensor) -> Tensor:
    """Primitives need a row, and an empty shard must still join every collective, both ways."""
    return x if x.shape[-2] else pad(x, (0, 0, 0, 1))


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "second derivatives (create_graph=True) are not supported with a ShardedGraph or a "
            "process_group"
        )


class _ResNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, backend: Backend, options: NormOptions, groups: Groups
    ) -> tuple[Tensor, Tensor]:
        out, statistics, affine = norm.forward(backend, as_matrix(x), options, groups)
        ctx.backend, ctx.options, ctx.groups = backend, options, groups
        ctx.save_for_backward(x, affine, statistics.moments, statistics.summary)
        ctx.mark_non_differentiable(statistics.summary)
        return out, statistics.summary

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        x, affine, *saved = ctx.saved_tensors
        statistics = Norm(ctx.options, ctx.groups, *saved)
        d_x = norm.backward(ctx.backend, as_matrix(grad), as_matrix(x), statistics, affine)
        return d_x, None, None, None


@torch.compiler.disable
def resnorm(x: Tensor, options: NormOptions, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """ResNorm over the rows [..., n, D] of all ranks, and its `Norm.summary`."""
    local = _backends.load(_backends.name_for(x.device))
    backend = AcrossRanks(local, ranks, is_empty=x.shape[-2] == 0)
    rows = _with_phantom(x)
    out, summary = _ResNorm.apply(
        rows.flatten(0, -2), backend, options, _checks.groups(rows, None, 1)
    )
    return out.view(rows.shape)[..., : x.shape[-2], :], summary


class ShardedRecurrence(Recurrence):
    """A Schedule on one rank's rows. `num_nodes` counts those of all ranks."""

    def __init__(
        self, shard: Shard, schedule: Schedule, num_nodes: int, dtype: torch.dtype
    ) -> None:
        wide = compute_dtype(dtype)
        # Checked on the whole graph's smallest degree, so that all ranks reach one verdict.
        largest = shard.largest_inverse_degree.to(wide)
        if largest * (schedule.repulsion or schedule.beta * num_nodes) > 1 and largest > 1:
            raise ValueError(
                "repulsion = beta * N must not exceed the smallest positive degree, "
                f"{1 / largest:.6g}, or the iteration diverges; lower it, or scale edge_weight up"
            )
        backend = cast(Backend, OnShard(_backends.load(_backends.name_for(shard.device)), shard))
        super().__init__(backend, shard.matrix(wide), schedule, max(num_nodes, 1), Groups())

    @property
    def is_polynomial(self) -> bool:
        """No back end can run all the steps alone: rows are exchanged between them."""
        return False


class _Iterate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        h: Tensor | None,
        recurrence: Recurrence,
        every_step: NormOptions | None,
        keep: bool,
    ) -> Tensor:
        ctx.recurrence, ctx.every_step, ctx.separate_h = recurrence, every_step, h is not None
        z, h = as_matrix(z), None if h is None else as_matrix(h)
        if every_step is None or recurrence.steps == 0:
            return iteration.linear(recurrence, z, h, None).out
        out, history = iteration.stepwise(recurrence, z, h, every_step, keep=keep)
        if history is not None:
            statistics = (part for step in history.norms for part in (step.moments, step.summary))
            ctx.save_for_backward(history.states, *statistics)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        history = None
        if saved := ctx.saved_tensors:
            steps = zip(saved[1::2], saved[2::2], strict=True)
            norms = [Norm(ctx.every_step, Groups(), *step) for step in steps]
            history = iteration.History(saved[0], norms)
        d_z, d_h = iteration.backward(
            ctx.recurrence, as_matrix(grad), separate_h=ctx.separate_h, history=history
        )
        return d_z, d_h, None, None, None


def iterate(
    recurrence: Recurrence, every_step: NormOptions | None, z: Tensor, h: Tensor | None
) -> Tensor:
    """Z_K on this rank's rows [n, D]."""
    keep = torch.is_grad_enabled() and z.requires_grad
    # Near its limit a linear step moves less than 16 bits resolve, so rounding each would stall it.
    dtype = compute_dtype(z.dtype) if every_step is None and recurrence.steps > 1 else z.dtype
    inputs = (None if x is None else _with_phantom(x).to(dtype) for x in (z, h))
    return _Iterate.apply(*inputs, recurrence, every_step, keep)[: len(z)].to(z.dtype)
