"""Activation and dropout on a tile. graphfuse's `_ops/dropout/spec.py` defines the mask."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from graphfuse._ops.dropout.spec import Epilogue, kept_scale, threshold


def epilogue_arguments(epilogue: Epilogue, device: torch.device) -> dict[str, Any]:
    """What a kernel takes for `load_mask` and `apply_epilogue`."""
    activation, p, seed = epilogue
    return mask_arguments(p, seed, device) | {"ACTIVATION": activation}


def mask_arguments(p: float, seed: torch.Tensor | None, device: torch.device) -> dict[str, Any]:
    """What a kernel takes for `load_mask`.

    A seed that was drawn on the host goes by value. One compiled form reads either kind, so that an
    eager warm-up leaves nothing to compile while a CUDA graph is captured.
    """
    host_seed = -1
    if seed is not None and seed.device != device:
        seed, host_seed = _never_read(device), int(seed)
    return {
        "seed": seed,
        "host_seed": host_seed,
        "threshold": threshold(p),
        "kept_scale": kept_scale(p),
    }


@functools.cache
def _never_read(device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device=device)


@triton.jit
def load_mask(
    seed: tl.tensor, host_seed: tl.tensor, threshold: tl.tensor, kept_scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    state = tl.load(seed, host_seed < 0, tl.full((), host_seed, tl.int64))
    return state, tl.full((), threshold, tl.int32), tl.full((), kept_scale, tl.float64)


@triton.jit
def drop(value: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A product, so that dropout hides no NaN."""
    state, threshold, kept_scale = mask
    bits = index.to(tl.uint32) * 0x61C88647 + state.to(tl.uint32)
    key = (index >> 32).to(tl.uint32) * 0x61C88647 + (state >> 32).to(tl.uint32)
    bits = (bits ^ (bits >> 16) ^ key) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    bits = (bits ^ (bits >> 15)) * 0x31848BAB
    is_kept = bits.to(tl.int32, bitcast=True) >= threshold
    return value * tl.where(is_kept, kept_scale.to(value.dtype), 0.0)


@triton.jit
def _times(x: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    return x * tl.full((), FACTOR, x.dtype)  # a bare literal might be rounded to float32


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """For x <= 0. Near zero exp(x) - 1 cancels, so there it is Taylor's series."""
    TERMS: tl.constexpr = 12 if x.dtype == tl.float64 else 7
    series = tl.full(x.shape, 1, x.dtype)
    for k in tl.static_range(TERMS, 1, -1):
        series = tl.fma(_times(x, 1 / k), series, 1.0)
    return tl.where(x > -0.25, x * series, tl.exp(x) - 1)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(_times(x, 0.7071067811865476))


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Comparisons are written so that a NaN goes where it does in torch."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "leaky_relu":
        x = tl.where(x > 0, x, _times(x, 0.01))
    elif ACTIVATION == "elu":
        x = tl.where(x > 0, x, expm1(x))
    elif ACTIVATION == "gelu":
        x *= normal_cdf(x)
    return x


@triton.jit
def _through_activation(grad: tl.tensor, x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The gradient in x, from that in `_activate(x)`."""
    if ACTIVATION == "relu":
        grad = tl.where(x <= 0, 0.0, grad)
    elif ACTIVATION == "leaky_relu":
        grad = tl.where(x > 0, grad, _times(grad, 0.01))
    elif ACTIVATION == "elu":
        grad = tl.where(x > 0, grad, grad * tl.exp(x))
    elif ACTIVATION == "gelu":
        grad *= normal_cdf(x) + _times(x, 0.3989422804014327) * tl.exp(-0.5 * x * x)
    return grad


@triton.jit
def apply_epilogue(
    x: tl.tensor,  # [R, C]
    grad: tl.tensor,  # [R, C] or None
    index: tl.tensor,  # int64 [R, C]: each element's place in the whole tensor
    mask: tl.tensor,  # from `load_mask`, or None
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """dropout(activation(x)), or given `grad`, the gradient in x."""
    value = _activate(x, ACTIVATION) if grad is None else grad
    if mask is not None:
        value = drop(value, index, mask)
    if grad is not None:
        value = _through_activation(value, x, ACTIVATION)
    return value
