"""The formulas in differentiable PyTorch, for `graphfuse.reference` and for second derivatives."""

import torch
from torch import Tensor

from ... import _axes, _checks, _fx
from ..._graph.groups import graphs_of, groups_of
from ..._precision import compute_dtype
from ..._public import public
from ..dropout.kernels import NO_EPILOGUE, Epilogue
from ..dropout.reference import formula as apply_epilogue
from .kernels import NormOptions


def moments(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Mean and NStd, each [..., N, 1]."""
    x = x.to(compute_dtype(x.dtype))
    mean = x.mean(-1, keepdim=True)
    return mean, ((x - mean).square().mean(-1, keepdim=True) + eps).sqrt()


def formula(
    x: Tensor,
    batch: Tensor | None,
    size: int,
    options: NormOptions,
    fixed: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    e, gamma, eps, shift = options
    mean, nstd = moments(x, eps)
    if fixed is None:
        average, peak = (over_graph(nstd, batch, size, how) for how in ("mean", "amax"))
    else:
        average, peak = fixed.to(nstd.dtype)
    shifted = x - (1 - nstd / peak) * mean if shift else x
    return apply_epilogue(shifted * average**gamma / nstd ** (e + gamma), epilogue).to(x.dtype)


def over_graph(x: Tensor, batch: Tensor | None, size: int, how: str) -> Tensor:
    """Reduce [..., N, C] over the nodes of each of `size` graphs, to broadcast against x."""
    if x.numel() == 0:
        return x
    if batch is None:
        return getattr(x, how)(-2, keepdim=True)
    index = batch.long()[:, None].expand_as(x)
    table = x.new_zeros(*x.shape[:-2], size, x.shape[-1])
    if how == "amax":  # not include_self=False, and no "mean": ONNX has neither
        return (table - torch.inf).scatter_reduce(-2, index, x, how).gather(-2, index)
    sums = table.scatter_add(-2, index, x).gather(-2, index)
    return (
        sums if how == "sum" else sums / over_graph(torch.ones_like(x[..., :1]), batch, size, "sum")
    )


def checked_graphs(x: Tensor, batch: Tensor | None, size: int | None) -> tuple[Tensor | None, int]:
    batch, size = graphs_of(x, batch, size)
    if batch is not None and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        groups_of(x, batch, size)
    return batch, size


@public("graphfuse.reference")
@_fx.leaf
def node_stats(
    x: Tensor, *, eps: float = 1e-5, node_dim: int | None = None
) -> tuple[Tensor, Tensor]:
    """See `graphfuse.node_stats`."""
    x = _axes.as_rows("x", x, _axes.stated(x, node_dim))
    mean, nstd = moments(x, _checks.non_negative("eps", eps))
    return mean[..., 0].to(x.dtype), nstd[..., 0].to(x.dtype)


@public("graphfuse.reference")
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
    """See `graphfuse.resnorm`."""
    rows = _axes.as_rows("x", x, _axes.stated(x, node_dim, batch))
    options = NormOptions.of(e, gamma, eps, shift)
    graphs = checked_graphs(rows, batch, batch_size)
    out = formula(rows, *graphs, options, epilogue=Epilogue.draw(x, activation, dropout))
    return _axes.shaped_like(x, out)
