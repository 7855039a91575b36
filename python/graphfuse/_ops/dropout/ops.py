"""graphfuse::dropout on x of any shape, and its gradient. Each is one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _checks
from ..._memory import empty, stored
from ..library import Binding, Op, Outputs, bind_nothing, differentiable_gradients, like_first
from . import reference
from .kernels import Epilogue, dropout_kernels

_SETTINGS = "str? activation, float p, Tensor? seed, str backend"


def _run(_: Binding, x: Tensor, grad: Tensor | None, *settings: Any) -> Outputs:
    (*epilogue, backend), out = settings, empty(x)
    grad = None if grad is None else stored(grad)
    dropout_kernels(backend).dropout(Epilogue(*epilogue), stored(x), grad, out)
    return (out,)


def _save(ctx: Any, inputs: Sequence[Any], _: Outputs) -> None:
    x, ctx.activation, ctx.p, seed, ctx.backend = inputs
    ctx.save_for_backward(None if ctx.activation is None else x, seed)


def _differentiate(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    x, seed = ctx.saved_tensors
    epilogue = Epilogue(ctx.activation, ctx.p, seed)
    if x is None:  # a mask is its own adjoint
        return dropout(grad, *epilogue, ctx.backend)
    if torch.is_grad_enabled():
        return differentiable_gradients(lambda x: reference.formula(x, epilogue), [x], grad)
    return dropout_backward(x, grad, *epilogue, ctx.backend)


def dropout_for_onnx(x: Tensor, activation: str | None, p: float, *_: Any) -> Outputs:
    """With the masks of ONNX's own Dropout."""
    out = reference.activate(x, activation)
    return (torch.dropout(out, p, train=True) if p else out,)


dropout = Op(
    f"dropout(Tensor x, {_SETTINGS}) -> Tensor",
    bind_nothing,
    lambda binding, x, *settings: _run(binding, x, None, *settings),
    like_first,
    lambda x, *_: _checks.floating("x", x),
)
dropout_backward = Op(
    f"dropout_backward(Tensor x, Tensor grad, {_SETTINGS}) -> Tensor",
    bind_nothing,
    _run,
    like_first,
)
dropout.define_gradient(_save, _differentiate)
dropout.define_for_onnx(dropout_for_onnx)
