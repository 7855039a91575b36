"""The formula in differentiable PyTorch, for `graphfuse.reference` and for second derivatives."""

from torch import Tensor
from torch.nn import functional

from ... import _checks, _fx
from ..._precision import compute_dtype
from ..._public import public
from . import mask
from .kernels import Epilogue, checked_activation


def activate(x: Tensor, activation: str | None) -> Tensor:
    """Spelt out, for TorchScript."""
    if activation is None:
        return x
    if activation == "relu":
        return functional.relu(x)
    if activation == "leaky_relu":
        return functional.leaky_relu(x)
    return functional.elu(x) if activation == "elu" else functional.gelu(x)


def formula(x: Tensor, epilogue: Epilogue) -> Tensor:
    activation, p, seed = epilogue
    value = activate(x.to(compute_dtype(x.dtype)), activation)
    if seed is not None:
        value = value * mask.factors(value, p, seed)
    return value.to(x.dtype)


@public("graphfuse.reference")
@_fx.leaf
def dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    activation: str | None = None,
) -> Tensor:
    """See `graphfuse.dropout`. From the same state of the generator it draws the same mask."""
    p, activation = _checks.fraction("p", p), checked_activation(activation)
    if activation is None and not (training and p):
        return x
    _checks.floating("x", x)
    out = formula(x.clone() if inplace else x, Epilogue.draw(x, activation, p if training else 0.0))
    return x.copy_(out) if inplace else out
