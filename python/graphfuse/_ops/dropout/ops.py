"""graphfuse::dropout on x of any shape, and its gradient. Each is one pass.

graphfuse::rectify is the same for a ReLU whose gradient is needed. It keeps one bit an element in
place of x, so x may be changed in place afterwards, as after torch's ReLU.
"""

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


def _passes(x: Tensor) -> Tensor:
    return x.new_empty((x.numel() + 31) // 32, dtype=torch.int32)


def _rectify(
    _: Binding, x: Tensor, passes: Tensor | None, p: float, seed: Tensor | None, backend: str
) -> Outputs:
    out, bits = empty(x), _passes(x) if passes is None else stored(passes)
    epilogue = Epilogue("relu", p, seed)
    dropout_kernels(backend).rectify(epilogue, stored(x), bits, out, passes is not None)
    return out, bits if passes is None else None


def _rectify_fake(x: Tensor, passes: Tensor | None, *_: object) -> Outputs:
    return x.new_empty(x.shape), _passes(x) if passes is None else None


def _save_passes(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    _, passes, ctx.p, seed, ctx.backend = inputs
    ctx.save_for_backward(outputs[1] if passes is None else passes, seed)


def _differentiate_rectify(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    passes, seed = ctx.saved_tensors
    return rectify(grad, passes, ctx.p, seed, ctx.backend)[:1]


# Given `passes`, it applies their mask in the ReLU's place. That is the gradient, of any order.
rectify = Op(
    "rectify(Tensor x, Tensor? passes, float p, Tensor? seed, str backend) -> (Tensor, Tensor)",
    bind_nothing,
    _rectify,
    _rectify_fake,
    lambda x, *_: _checks.floating("x", x),
)
rectify.define_gradient(_save_passes, _differentiate_rectify)
rectify.define_for_onnx(lambda x, _, p, *__: (*dropout_for_onnx(x, "relu", p), None))
