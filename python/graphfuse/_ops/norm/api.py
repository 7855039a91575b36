"""`node_stats`, `resnorm` and `FusedResNorm`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..._core import backends, checks, compat
from ..._core.public import FusedModule, leaf, public
from ..._core.tensors import compute_dtype
from ..._graph.groups import graphs_of, groups_of
from ..across_ranks import NormGroup
from ..dropout.spec import NO_EPILOGUE, Epilogue, checked_activation
from . import op, spec
from .repeats import unless_repeated
from .spec import NormOptions


@public()
@leaf
def node_stats(
    x: Tensor, *, eps: float = 1e-5, node_dim: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each node's mean and NStd = sqrt(biased variance + eps) over its features.

    `x` is [..., N, D], and both results are [..., N] in its dtype. `node_dim` is as in `resnorm`.

    >>> gf.node_stats(torch.tensor([[1.0, 3.0]]), eps=0)
    (tensor([2.]), tensor([1.]))
    """
    x = checks.as_rows("x", x, checks.stated_axis(x, node_dim))
    mean, nstd = _moments(x, checks.non_negative("eps", eps))
    # Copies, so that changing a result in place leaves what backward saved alone.
    return mean.to(x.dtype, copy=True), nstd.to(x.dtype, copy=True)


@public()
@leaf
def resnorm(
    x: Tensor,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    *,
    e: float = 0.1,
    gamma: float = 0.5,
    eps: float = 1e-5,
    shift: bool = True,
    activation: str | None = None,
    dropout: float = 0.0,
    node_dim: int | None = None,
) -> Tensor:
    """y_i = (x_i - (1 - s_i / max(s)) * m_i) * avg(s)^gamma / s_i^(e + gamma), like x in shape.

    Args:
        x: [..., N, D]. m and s are its `node_stats` with `eps`.
        batch: [N], each node's graph. max and avg run over one graph of one leading index.
        batch_size: the number of graphs, which spares a GPU the wait for `batch.max()`.
        e, gamma: the exponents, in [0, 1].
        shift: False drops the term in m.
        activation, dropout: what `graphfuse.dropout` would do to y, within the same passes.
        node_dim: the axis of the nodes. All axes after it hold one node's features. It is
            required if x has more than two axes and there is no `batch`.

    >>> gf.resnorm(torch.randn(5, 16), torch.tensor([0, 0, 1, 1, 1]), 2).shape
    torch.Size([5, 16])
    """
    rows = checks.as_rows("x", x, checks.stated_axis(x, node_dim, batch))
    options = NormOptions.of(e, gamma, eps, shift)
    graphs, epilogue = graphs_of(rows, batch, batch_size), Epilogue.draw(x, activation, dropout)
    return checks.shaped_like(x, apply(rows, options, *graphs, epilogue=epilogue)[0])


@compat.untraced_on_old_torch
def _moments(x: Tensor, eps: float) -> Sequence[Tensor]:
    if (backend := backends.name_for(x.device)) == backends.REFERENCE:
        return [moment[..., 0] for moment in spec.moments(x, eps)]
    return op.moments(op.MomentsArguments(x, eps, backend))[0].view(2, *x.shape[:-1]).unbind()


@compat.untraced_on_old_torch
def apply(
    x: Tensor,
    options: NormOptions,
    batch: Tensor | None,
    batch_size: int,
    *,
    known: Tensor | None = None,
    fixed: Tensor | None = None,
    group: NormGroup | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> tuple[Tensor, Tensor | None]:
    """epilogue(ResNorm(x)) for checked arguments, and from the kernels its `Norm.summary`.

    `known` and `fixed` are the op's. The summary is taken over the ranks of any `group`.
    """
    if group is not None and fixed is None and 0 not in x.shape[:-2]:
        return group.resnorm(x, options, epilogue)
    if (backend := backends.name_for(x.device)) == backends.REFERENCE:
        if not compat.is_recorded():
            groups_of(x, batch, batch_size)  # checks the ids
        return spec.formula(x, batch, batch_size, options, fixed, epilogue), None
    args = op.Arguments(x, known, fixed, batch, batch_size, *options, backend, *epilogue)
    out, _, summary, _ = op.resnorm(args)
    return out, summary


@public()
class FusedResNorm(FusedModule):
    """`graphfuse.resnorm` as a module. It has no learnable parameters.

    Args:
        in_channels: the width D, over all axes after `node_dim`. If given, it is checked.
        activation, dropout: what follows the norm, in the same passes. It drops only in training.
        track_running_stats: keep running averages of avg(NStd) and max(NStd) while training and
            use them in evaluation, so that a node's result does not depend on its mini-batch.
        momentum: the weight of each new batch in those averages. The first batch sets them.
        process_group: take avg(NStd) and max(NStd) over the rows of all its ranks, which must then
            make every call together. Copies share the group, and pickling is refused.

    >>> gf.FusedResNorm(16)(torch.randn(5, 16)).shape
    torch.Size([5, 16])
    """

    running_avg_nstd: Tensor
    running_max_nstd: Tensor
    num_batches_tracked: Tensor
    _group: NormGroup | None = None
    # These defaults serve pickles that predate the options.
    activation: str | None = None
    dropout = 0.0
    node_dim: int | None = -2

    def __init__(
        self,
        in_channels: int | None = None,
        *,
        e: float = 0.1,
        gamma: float = 0.5,
        eps: float = 1e-5,
        shift: bool = True,
        activation: str | None = None,
        dropout: float = 0.0,
        node_dim: int | None = None,
        track_running_stats: bool = False,
        momentum: float = 0.1,
        process_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        self.in_channels = None if in_channels is None else checks.count("in_channels", in_channels)
        self.e, self.gamma, self.eps, self.shift = NormOptions.of(e, gamma, eps, shift)
        self.activation = checked_activation(activation)
        self.dropout = checks.fraction("dropout", dropout)
        self.node_dim = None if node_dim is None else checks.axis(node_dim)
        self.track_running_stats = track_running_stats
        self.momentum = checks.fraction("momentum", momentum)
        self.process_group = process_group
        if track_running_stats:
            self.register_buffer("running_avg_nstd", torch.ones(()))
            self.register_buffer("running_max_nstd", torch.ones(()))
            self.register_buffer("num_batches_tracked", torch.zeros((), dtype=torch.int64))

    @property
    def process_group(self) -> "torch.distributed.ProcessGroup | None":
        return None if self._group is None else self._group.ranks.group

    @process_group.setter
    def process_group(self, group: "torch.distributed.ProcessGroup | None") -> None:
        if group is None:
            self.__dict__.pop("_group", None)
        else:
            self._group = NormGroup(group)

    def reset_parameters(self) -> None:
        """Forget the running averages."""
        if self.track_running_stats:
            self.running_avg_nstd.fill_(1)
            self.running_max_nstd.fill_(1)
            self.num_batches_tracked.zero_()

    @leaf
    def forward(
        self, x: Tensor, batch: Tensor | None = None, batch_size: int | None = None
    ) -> Tensor:
        checks.floating("x", x)
        return self._normalize(x, self._epilogue(x), batch, batch_size)

    def _normalize(
        self,
        x: Tensor,
        epilogue: Epilogue,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        rows = checks.as_rows("x", x, checks.stated_axis(x, self.node_dim, batch))
        options = self._options_for(rows, batch)
        graphs = graphs_of(rows, batch, batch_size)
        out, summary = apply(
            rows, options, *graphs, fixed=self._fixed(), group=self._group, epilogue=epilogue
        )
        self._track(summary)
        return checks.shaped_like(x, out)

    def _must_be_called(self) -> bool:
        """Whether a hook or another `forward` would be missed if a layer fused this norm."""
        is_replaced = type(self).forward is not FusedResNorm.forward or "forward" in self.__dict__
        return is_replaced or compat.has_hooks(self) or compat.has_global_hooks()

    def _accepts_batch(self) -> bool:
        return self._group is None and not self.track_running_stats

    @contextmanager
    def _inside(self, node_dim: int, group: NormGroup | None) -> Iterator[None]:
        """While a layer calls this norm, the layer's axis and ranks fill in what it lacks."""
        own = self.node_dim, self._group
        self.node_dim = node_dim if self.node_dim is None else self.node_dim
        self._group = group or self._group
        try:
            yield
        finally:
            self.node_dim, self._group = own

    def _options_for(self, x: Tensor, batch: Tensor | None) -> NormOptions:
        if self.in_channels is not None and x.shape[-1] != self.in_channels:
            raise ValueError(
                f"x has {x.shape[-1]} features per node, but in_channels is {self.in_channels}"
                + (f"; {checks.axis_advice(x)}" if x.dim() > 2 else "")
            )
        if self._group is not None and batch is not None:
            raise ValueError(
                "process_group makes the rows of all ranks one graph, but batch asks for "
                "statistics per graph; graphs that each lie on one rank need no process_group"
            )
        if self.track_running_stats:
            if batch is not None:
                raise ValueError(
                    "track_running_stats=True keeps one set of statistics, but batch asks for one "
                    "per graph; drop one of the two"
                )
            checks.same_device("x", x, "the module", self.running_avg_nstd)
        return NormOptions.of(self.e, self.gamma, self.eps, self.shift)

    def _can_take_epilogue(self) -> bool:
        """Whether `_normalize` with a caller's Epilogue may stand in for a call of this module."""
        return self.activation is None and not self.dropout and not self._must_be_called()

    def _epilogue(self, x: Tensor) -> Epilogue:
        return Epilogue.draw(x, self.activation, self.dropout if self.training else 0.0)

    def _fixed(self) -> Tensor | None:
        if self.training or not self.track_running_stats:
            return None
        wide = compute_dtype(self.running_avg_nstd.dtype)  # autocast stacks only its own 16 bits
        return torch.stack([self.running_avg_nstd.to(wide), self.running_max_nstd.to(wide)])

    def _track(self, summary: Tensor | None) -> None:
        if summary is None or not (self.training and self.track_running_stats):
            return
        total, peak, _, rows = summary.unbind(1)
        seen = (rows.sum() > 0) & summary.isfinite().all()  # one overflow must not last for good
        seen = unless_repeated(seen)
        weight = torch.where(self.num_batches_tracked == 0, 1.0, self.momentum)
        for running, new in ((self.running_avg_nstd, total / rows), (self.running_max_nstd, peak)):
            moved = running * (1 - weight) + new.mean() * weight
            # The view is needed because torch.compile loses a write to a 0-d float64 tensor.
            running.view(1).copy_(torch.where(seen, moved, running))
        self.num_batches_tracked += seen

    def extra_repr(self) -> str:
        width = "" if self.in_channels is None else f"{self.in_channels}, "
        defaults = {
            "activation": None,
            "dropout": 0,
            "node_dim": None,
            "track_running_stats": False,
        }
        changed = [name for name, value in defaults.items() if getattr(self, name) != value]
        rest = "".join(f", {name}={getattr(self, name)!r}" for name in changed)
        return f"{width}e={self.e}, gamma={self.gamma}, eps={self.eps}, shift={self.shift}{rest}"
