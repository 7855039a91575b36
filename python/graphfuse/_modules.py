"""The public modules."""

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from . import _calls, _checks
from ._algorithms.recurrence import Schedule
from ._graph.normalization import Rule
from ._primitives import NormOptions

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from .distributed._norm import NormGroup

_FORMAT_VERSION = 1


class _FusedModule(nn.Module):
    """Stamps pickles with a format version, and turns TorchScript away."""

    _version = _FORMAT_VERSION  # torch puts this in a state_dict's metadata

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_format_version": _FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _checks.format_version(type(self).__name__, state.pop("_format_version"), _FORMAT_VERSION)
        super().__setstate__(state)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"{type(self).__name__} does not support TorchScript; use torch.compile or torch.export"
        )


class FusedResNorm(_FusedModule):
    """`graphfuse.resnorm` as a module. It has no learnable parameters.

    Args:
        in_channels: the width D. If given, it is checked.
        track_running_stats: keep running averages of avg(NStd) and max(NStd) while training and
            use them in evaluation, so that a node's result does not depend on its mini-batch.
        momentum: the weight of each new batch in those averages. The first batch sets them.
        process_group: take avg(NStd) and max(NStd) over the rows of all its ranks, which must then
            make every call together. Copies share the group, and pickling is refused.
    """

    __module__ = "graphfuse"  # pickles name the public path

    running_avg_nstd: Tensor
    running_max_nstd: Tensor
    num_batches_tracked: Tensor
    _group: "NormGroup | None" = None

    def __init__(
        self,
        in_channels: int | None = None,
        *,
        e: float = 0.1,
        gamma: float = 0.5,
        eps: float = 1e-5,
        shift: bool = True,
        track_running_stats: bool = False,
        momentum: float = 0.1,
        process_group: "ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        self.in_channels = (
            None if in_channels is None else _checks.count("in_channels", in_channels)
        )
        self.e, self.gamma, self.eps, self.shift = _checks.norm_options(e, gamma, eps, shift)
        self.track_running_stats = track_running_stats
        self.momentum = _checks.fraction("momentum", momentum)
        self.process_group = process_group
        if track_running_stats:
            self.register_buffer("running_avg_nstd", torch.ones(()))
            self.register_buffer("running_max_nstd", torch.ones(()))
            self.register_buffer("num_batches_tracked", torch.zeros((), dtype=torch.int64))

    @property
    def process_group(self) -> "ProcessGroup | None":
        return None if self._group is None else self._group.ranks.group

    @process_group.setter
    def process_group(self, group: "ProcessGroup | None") -> None:
        if group is None:
            self.__dict__.pop("_group", None)
        else:
            from .distributed._norm import NormGroup

            self._group = NormGroup(group)

    def reset_parameters(self) -> None:
        """Forget the running averages."""
        if self.track_running_stats:
            self.running_avg_nstd.fill_(1)
            self.running_max_nstd.fill_(1)
            self.num_batches_tracked.zero_()

    def forward(
        self, x: Tensor, batch: Tensor | None = None, batch_size: int | None = None
    ) -> Tensor:
        options = self._options_for(x, batch)
        batch_size = _checks.batch_count(x, batch, batch_size)
        resnorm = _calls.resnorm if self._group is None else self._group.resnorm
        out, summary = resnorm(x, options, batch, batch_size, fixed=self._fixed())
        self._track(summary)
        return out

    def _options_for(self, x: Tensor, batch: Tensor | None) -> NormOptions:
        _checks.features("x", x)
        if self.in_channels is not None and x.shape[-1] != self.in_channels:
            raise ValueError(f"x has width {x.shape[-1]}, but in_channels is {self.in_channels}")
        if self.track_running_stats:
            if batch is not None:
                raise ValueError(
                    "track_running_stats=True keeps one set of statistics, but batch asks for one "
                    "per graph; drop one of the two"
                )
            _checks.same_device("x", x, "the module", self.running_avg_nstd)
        return _checks.norm_options(self.e, self.gamma, self.eps, self.shift)

    def _fixed(self) -> Tensor | None:
        if self.training or not self.track_running_stats:
            return None
        return torch.stack([self.running_avg_nstd, self.running_max_nstd])

    def _track(self, summary: Tensor) -> None:
        if not (self.training and self.track_running_stats):
            return
        total, peak, _, rows = summary.unbind(1)
        seen = (rows.sum() > 0) & summary.isfinite().all()  # one overflow must not last for good
        weight = torch.where(self.num_batches_tracked == 0, 1.0, self.momentum)
        for running, new in ((self.running_avg_nstd, total / rows), (self.running_max_nstd, peak)):
            moved = running * (1 - weight) + new.mean() * weight
            # Through a view: torch.compile loses a direct write to a 0-d float64 tensor.
            running.view(1).copy_(torch.where(seen, moved, running))
        self.num_batches_tracked += seen

    def extra_repr(self) -> str:
        width = "" if self.in_channels is None else f"{self.in_channels}, "
        tracked = ", track_running_stats=True" if self.track_running_stats else ""
        return f"{width}e={self.e}, gamma={self.gamma}, eps={self.eps}, shift={self.shift}{tracked}"


class FusedGCNPlus(_FusedModule):
    """`graphfuse.gcn_plus` as a module, or with `norm`, `graphfuse.gcn_plus_resnorm`.

    Args:
        K: the number of steps.
        alpha: the smoothing weight. APPNP's teleport probability is 1 / (1 + alpha).
        norm: a FusedResNorm, applied after the last step, or with `every_step` after each one.
        normalization, self_loops: as in Graph. A Graph passed to `forward` keeps its own.
        dropout: in training, the chance that an entry of P is dropped, drawn anew at each step.
    """

    __module__ = "graphfuse"

    def __init__(
        self,
        K: int,
        *,
        alpha: float = 9.0,
        beta: float = 0.0,
        repulsion: float | None = None,
        norm: FusedResNorm | None = None,
        every_step: bool = False,
        normalization: str | None = "sym",
        self_loops: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        schedule = Schedule.gcn_plus(K, alpha, beta, repulsion, dropout)
        schedule.check_normalization(_checks.normalization(normalization))
        if norm is not None and not isinstance(norm, FusedResNorm):
            raise TypeError(
                f"norm must be a FusedResNorm or None, got {type(norm).__name__}; "
                "apply other norms after this module"
            )
        if every_step and norm is None:
            raise ValueError("every_step=True needs a norm; pass norm=FusedResNorm()")
        if every_step and norm is not None and norm.track_running_stats:
            raise ValueError(
                "track_running_stats=True keeps one set of statistics, but every_step=True needs "
                "one per step; drop one of the two"
            )
        self.K, self.alpha, self.beta, self.repulsion = K, alpha, beta, repulsion
        self.norm, self.every_step, self.dropout = norm, every_step, dropout
        self.normalization, self.self_loops = normalization, self_loops

    def reset_parameters(self) -> None:
        if self.norm is not None:
            self.norm.reset_parameters()

    def forward(
        self,
        x: Tensor,
        edge_index: Any,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """`edge_index` is a Graph, a ShardedGraph, or anything that Graph accepts."""
        _checks.features("x", x)
        dropout = self.dropout if self.training else 0.0
        schedule = Schedule.gcn_plus(self.K, self.alpha, self.beta, self.repulsion, dropout)
        batch_size = _checks.batch_count(x, batch, batch_size)
        rule = Rule(self.normalization, "missing" if self.self_loops else "none")
        graph = _calls.graph_for(x, edge_index, edge_weight, rule)
        if self.norm is None:
            return _calls.iterate(x, graph, schedule, batch, batch_size)[0]
        options = self.norm._options_for(x, batch)
        if self.norm._group is not None:
            self.norm._group.check_graph(graph, self.every_step)
            if not self.every_step:
                return self.norm(_calls.iterate(x, graph, schedule, batch, batch_size)[0], batch)
        if self.every_step:
            return _calls.iterate(x, graph, schedule, batch, batch_size, every_step=options)[0]
        out, summary = _calls.iterate_resnorm(
            x, graph, schedule, options, batch, batch_size, fixed=self.norm._fixed()
        )
        self.norm._track(summary)
        return out

    def extra_repr(self) -> str:
        push = f"beta={self.beta}" if self.repulsion is None else f"repulsion={self.repulsion}"
        return (
            f"K={self.K}, alpha={self.alpha} (teleport {1 / (1 + self.alpha):.4g}), {push}, "
            f"every_step={self.every_step}, normalization={self.normalization!r}, "
            f"self_loops={self.self_loops}, dropout={self.dropout}"
        )
