"""`dropout`."""

import torch
from torch import Tensor

from ... import _backends, _checks, _fx, _torch
from ..._public import public
from . import ops
from .kernels import Epilogue, checked_activation


@_torch.untraced_on_old_torch
def _apply(x: Tensor, activation: str | None, p: float, inplace: bool) -> Tensor:
    backend, epilogue = _backends.name_for(x.device), Epilogue.draw(x, activation, p)
    is_saved = activation is not None and x.requires_grad and torch.is_grad_enabled()
    # torch.jit.trace runs the call again under no_grad, and wants the same op both times.
    if activation == "relu" and (is_saved or torch.jit.is_tracing()):
        return ops.rectify(x, None, epilogue.p, epilogue.seed, backend)[0]
    return ops.dropout(x.clone() if inplace and is_saved else x, *epilogue, backend)[0]


@public()
@_fx.leaf
def dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    activation: str | None = None,
) -> Tensor:
    """dropout(activation(x)) in one pass, with no mask stored. x may have any shape.

    Args:
        p: the chance that an element becomes 0. The others are divided by 1 - p.
        training: False leaves out the dropout.
        inplace: copy the result into x, and return x. That costs a pass and saves nothing.
        activation: None, "relu", "leaky_relu", "elu" or "gelu", with torch's default parameters.

    >>> gf.dropout(torch.tensor([-1.0, 2.0]), training=False, activation="relu")
    tensor([0., 2.])
    """
    p, activation = _checks.fraction("p", p), checked_activation(activation)
    if activation is None and not (training and p):
        return x
    _checks.floating("x", x)
    out = _apply(x, activation, p if training else 0.0, inplace)
    return x.copy_(out) if inplace else out
