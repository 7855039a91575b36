"""`DropoutKernels` in plain PyTorch, for devices that have no kernels of their own."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.tensors import compute_dtype
from . import spec
from .spec import Epilogue

_CHUNK = 1 << 22  # elements; bounds the hash's int64 temporaries


def dropout(
    epilogue: Epilogue, x: Tensor, grad: Tensor | None, out: Tensor, first: int = 0
) -> None:
    (activation, p, seed), dtype = epilogue, compute_dtype(x.dtype)
    for start in range(0, x.numel(), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        value = x.view(-1)[chunk].to(dtype)
        factors = 1.0 if seed is None else spec.factors(value, p, seed, first + start)
        if grad is None:
            out.view(-1)[chunk] = _activate(activation, value) * factors
        else:
            out.view(-1)[chunk] = _through(
                activation, value, grad.view(-1)[chunk].to(dtype) * factors
            )


def rectify(epilogue: Epilogue, x: Tensor, passes: Tensor, out: Tensor, is_gradient: bool) -> None:
    dropout(epilogue._replace(activation=None) if is_gradient else epilogue, x, None, out)
    bits = 1 << torch.arange(32, dtype=torch.int32, device=passes.device)
    passes = passes[: (x.numel() + 31) // 32]
    chunks = x.view(-1).split(_CHUNK), out.view(-1).split(_CHUNK), passes.split(_CHUNK // 32)
    for values, results, words in zip(*chunks, strict=True):
        if is_gradient:
            results.masked_fill_((words[:, None] & bits).view(-1)[: len(values)] == 0, 0)
        else:
            is_passed = functional.pad(~(values <= 0), (0, -len(values) % 32)).view(-1, 32)
            torch.sum(is_passed * bits, 1, dtype=torch.int32, out=words)


def _activate(activation: str | None, x: Tensor) -> Tensor:
    if activation == "elu":  # older versions of torch's lose every digit near 0
        return x.where(x > 0, x.expm1())
    if activation == "gelu":  # on a CPU, torch's own is rougher in float32, and NaN at infinity
        return x * torch.special.ndtr(x)
    return x if activation is None else getattr(functional, activation)(x)


def _through(activation: str | None, x: Tensor, grad: Tensor) -> Tensor:
    if activation == "relu":
        return grad.masked_fill(x <= 0, 0)
    if activation == "leaky_relu":
        return grad.where(x > 0, grad * 0.01)
    if activation == "elu":
        return grad.where(x > 0, grad * x.exp())
    if activation == "gelu":
        return grad * (torch.special.ndtr(x) + x * (x * x / -2).exp() / math.sqrt(2 * math.pi))
    return grad
