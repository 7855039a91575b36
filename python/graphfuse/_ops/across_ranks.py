"""What the ops do across the ranks of a process group: ResNorm, and taking a sharded graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core import backends, compat
from .._core.ranks import Ranks
from .._graph.groups import Groups, groups_of
from .._graph.options import Options
from .._graph.structure import Edges
from .dropout.spec import Epilogue, on_rank
from .norm import op
from .norm.spec import Grad, Known, Norm, NormKernels, NormOptions, norm_kernels

# Takes z, h and eps, and returns the first outputs of graphfuse::iterate.
Iteration = Callable[[Tensor, Tensor | None, float | None], Sequence[Tensor]]


class OwnPart(NamedTuple):
    """One rank's edges as a rectangular graph, and the rows for its sources, targets and edges."""

    edges: Edges
    rows: list[list[Tensor]]
    rank: int


class Sharded:
    """A graph whose rows are spread over ranks. It runs the ops itself, with its own kernels."""

    _group: NormGroup
    _options: Options
    _check_options: Callable[..., None]
    _iteration: Callable[..., Iteration]
    _spmm: Callable[..., Tensor]
    _own_part: Callable[..., AbstractContextManager[OwnPart]]
    _as_given: Callable[[Tensor], Tensor]


def with_phantom(x: Tensor) -> Tensor:
    """x, or one row of zeros if it has none: an empty rank must still join every collective."""
    return x if x.shape[-2] else pad(x, (0, 0, 0, 1))


class NormAcrossRanks:
    """`NormKernels` whose summaries cover all ranks. A phantom row counts for nothing."""

    def __init__(self, local: NormKernels, ranks: Ranks, is_phantom: bool) -> None:
        self._local, self._ranks, self._is_phantom = local, ranks, is_phantom
        self.moments, self.affine = local.moments, local.affine
        self.row_dots, self.grad_dots = local.row_dots, local.grad_dots

    def gather(self, part: Tensor) -> Tensor:
        return self._ranks.gather(torch.zeros_like(part) if self._is_phantom else part)

    def summarize(self, moments: Tensor, groups: Groups) -> Tensor:
        totals, peaks, ties, rows = self.gather(self._local.summarize(moments, groups)).unbind(2)
        peak = peaks.amax(0)
        return torch.stack([totals.sum(0), peak, (ties * (peaks == peak)).sum(0), rows.sum(0)], 1)

    def forward(self, x: Tensor, out: Tensor | None, known: Known) -> Norm:
        moments = self.moments(x, known.options.eps) if known.moments is None else known.moments
        summary = self.summarize(moments, known.groups)
        return self._local.forward(x, out, known._replace(moments=moments, summary=summary))

    def summarize_grad(self, norm: Norm, dots: Tensor) -> Tensor:
        # Given the global summary in `norm`, both gradients are sums over rows.
        return self.gather(self._local.summarize_grad(norm, dots)).sum(0)

    def backward(self, norm: Norm, work: Grad) -> None:
        dots = self.grad_dots(norm, work.grad, work.x) if work.dots is None else work.dots
        self._local.backward(norm, work._replace(dots=dots, shared=self.summarize_grad(norm, dots)))


class NormGroup:
    """The ranks that share one set of statistics."""

    def __init__(self, group: torch.distributed.ProcessGroup) -> None:
        self.ranks = Ranks(group)

    @compat.untraced
    def resnorm(self, x: Tensor, options: NormOptions, epilogue: Epilogue) -> tuple[Tensor, Tensor]:
        """ResNorm over the rows [..., n, D] of all ranks, and its `Norm.summary`."""
        backend, rows = backends.name_for(x.device), with_phantom(x)
        if epilogue.seed is not None:
            epilogue = epilogue._replace(seed=on_rank(epilogue.seed, self.ranks.rank))
        kernels = NormAcrossRanks(norm_kernels[backend], self.ranks, rows is not x)
        bound = op.Bound(kernels, groups_of(rows, None, 1), options, epilogue, spans_ranks=True)
        args = op.Arguments(rows, None, None, None, 1, *options, backend, *epilogue)
        out, _, summary, _ = op.resnorm(args, None, bound)
        return out[..., : x.shape[-2], :], summary

    def check_graph(self, graph: object, every_step: bool) -> None:
        """Check that FusedGCNPlus can honour this group on `graph`."""
        if isinstance(graph, Sharded):
            ours, theirs = self.ranks.members(), graph._group.ranks.members()
            if ours != theirs:
                raise ValueError(
                    f"the norm's process_group has the ranks {ours}, but the ShardedGraph is "
                    f"spread over {theirs}; without process_group the norm covers the whole graph"
                )
        elif every_step:
            raise ValueError(
                "every_step=True with a norm that has a process_group needs a ShardedGraph; "
                "build one, or drop one of the two"
            )

    def __deepcopy__(self, memo: object) -> NormGroup:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a FusedResNorm with a process_group cannot be pickled, as the group exists only in "
            "this run; save the model's state_dict(), or set process_group = None first"
        )
