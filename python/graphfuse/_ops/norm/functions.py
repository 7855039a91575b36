"""`node_stats` and `resnorm`."""

from typing import Any

from torch import Tensor

from ... import _axes, _backends, _checks, _fx, _torch
from ..._graph.groups import graphs_of
from ..._public import public
from ..dropout.kernels import NO_EPILOGUE, Epilogue
from . import ops
from .kernels import NormOptions


@_torch.untraced_on_old_torch
def apply(
    x: Tensor,
    options: NormOptions,
    batch: Tensor | None,
    batch_size: int,
    *,
    known: Tensor | None = None,
    fixed: Tensor | None = None,
    group: Any = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> tuple[Tensor, Tensor]:
    """epilogue(ResNorm(x)) and its `Norm.summary`, for checked arguments. See `ops.resnorm`.

    `group` is a `NormGroup` of `graphfuse.distributed`, over whose ranks the summary is taken.
    """
    if group is not None and fixed is None and 0 not in x.shape[:-2]:
        return group.resnorm(x, options, epilogue)
    backend = _backends.name_for(x.device)
    out, _, summary, _ = ops.resnorm(
        x, known, fixed, batch, batch_size, *options, backend, *epilogue
    )
    return out, summary


@_torch.untraced_on_old_torch
def _moments(x: Tensor, eps: float) -> Tensor:
    return ops.moments(x, eps, _backends.name_for(x.device))[0]


@public()
@_fx.leaf
def node_stats(
    x: Tensor, *, eps: float = 1e-5, node_dim: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each node's mean and NStd = sqrt(biased variance + eps) over its features.

    `x` is [..., N, D], and both results are [..., N] in its dtype. `node_dim` is as in `resnorm`.

    >>> gf.node_stats(torch.tensor([[1.0, 3.0]]), eps=0)
    (tensor([2.]), tensor([1.]))
    """
    x = _axes.as_rows("x", x, _axes.stated(x, node_dim))
    mean, nstd = _moments(x, _checks.non_negative("eps", eps)).view(2, *x.shape[:-1])
    # Copies, so that changing a result in place leaves what backward saved alone.
    return mean.to(x.dtype, copy=True), nstd.to(x.dtype, copy=True)


@public()
@_fx.leaf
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
    rows = _axes.as_rows("x", x, _axes.stated(x, node_dim, batch))
    options = NormOptions.of(e, gamma, eps, shift)
    graphs, epilogue = graphs_of(rows, batch, batch_size), Epilogue.draw(x, activation, dropout)
    return _axes.shaped_like(x, apply(rows, options, *graphs, epilogue=epilogue)[0])
