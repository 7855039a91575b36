"""Activation and dropout: the mask, the formula, and what a back end does.

The mask is a hash of a seed and an element's index, so only the seed is ever stored. The index
counts elements in row-major order, whatever the strides. The conventions for kernels are those of
norm/spec.py.
"""

import hashlib
import struct
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ..._core import checks, compat
from ..._core.backends import Switch
from ..._core.tensors import compute_dtype

ACTIVATIONS = (None, "relu", "leaky_relu", "elu", "gelu")  # in the order of csrc/dropout/api.h
_SEEDS = 1 << 62
_WORD = 0xFFFFFFFF
_STRIDE = 0x61C88647  # from the golden ratio: neighbours start far apart
# With two rounds, elements at a few distances such as 525,175 would be correlated by 0.5%.
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97, 0x31848BAB)


def draw_seed(x: Tensor) -> Tensor:
    """One int64 from torch's generator for the device of x."""
    if compat.is_exporting_onnx():
        return x.new_zeros((), dtype=torch.int64)  # `factors` will not read it
    if torch.compiler.is_compiling() and compat.may_recompute_anything():
        # Backward would draw the seed again. In a checkpoint it first restores the generator.
        return checkpoint(_drawn_on_device, x.new_empty(0), use_reentrant=False)
    if not x.is_cuda or compat.is_traced(x) or compat.is_capturing(x):
        return _drawn_on_device(x)
    # A GPU's generator is a seed and an offset on the host, so reading it spares a launch.
    generator = torch.cuda.default_generators[x.get_device()]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)  # torch accepts only multiples of 4
    state = struct.pack("QQ", generator.initial_seed(), offset)
    seed = int.from_bytes(hashlib.blake2b(state, digest_size=8).digest(), "little") % _SEEDS
    return torch.tensor(seed, device="cpu")


def _drawn_on_device(x: Tensor) -> Tensor:
    return torch.randint(_SEEDS - 1, (), device=x.device)


def at_step(seed: Tensor, step: int) -> Tensor:
    """Another mask for each step of an iteration."""
    return seed + (step << 32)


def on_rank(seed: Tensor, rank: int) -> Tensor:
    """For ranks that hold other rows of one matrix, and were seeded alike to get equal weights."""
    return seed + rank * 0x9E3779B97F4A7C15 % _SEEDS


def threshold(p: float) -> int:
    """An element is kept if its hash, as an int32, is at least this."""
    return min(int(p * 2**32), _WORD) - 2**31


def kept_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def hashed(seed: Tensor, index: Tensor) -> Tensor:
    """An int32 for each index, held in int64, where none of the products overflows."""
    bits = ((index & _WORD) * _STRIDE + (seed & _WORD)) & _WORD
    bits = bits ^ (bits >> 16) ^ (((index >> 32) * _STRIDE + (seed >> 32)) & _WORD)
    for multiplier in _MULTIPLIERS[:-1]:
        bits = bits * multiplier & _WORD
        bits = bits ^ (bits >> 15)
    return ((bits * _MULTIPLIERS[-1] + 2**31) & _WORD) - 2**31


def factors(x: Tensor, p: float, seed: Tensor, first: int = 0) -> Tensor:
    """Like x: 0 with probability p, else 1 / (1 - p). x starts at element `first` of the mask."""
    if compat.is_exporting_onnx() or compat.has_own_ops(x):  # a file or a message draws its own
        return torch.dropout(torch.ones_like(x), p, train=True)
    index = torch.arange(first, first + x.numel(), device=x.device).view(x.shape)
    return (hashed(seed, index) >= threshold(p)).to(x.dtype) * kept_scale(p)


class Epilogue(NamedTuple):
    """x -> dropout(activation(x)), as the last thing that a pass does."""

    activation: str | None = None
    p: float = 0.0
    seed: Tensor | None = None  # exactly if p > 0

    @staticmethod
    def draw(x: Tensor, activation: str | None, dropout: float) -> "Epilogue":
        """Checks the arguments. Without dropout, torch's generator is left alone."""
        if activation is None and type(dropout) is float and not dropout:
            return NO_EPILOGUE
        activation, p = checked_activation(activation), checks.fraction("dropout", dropout)
        return Epilogue(activation, p, draw_seed(x) if p else None)

    def is_identity(self) -> bool:
        return self.activation is None and self.seed is None


NO_EPILOGUE = Epilogue()


def checked_activation(activation: str | None) -> str | None:
    if activation not in ACTIVATIONS:
        names = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"activation must be one of {names}, got {activation!r}")
    return activation


def activate(x: Tensor, activation: str | None) -> Tensor:
    """Each case is spelt out, so that TorchScript can compile it."""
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
        value = value * factors(value, p, seed)
    return value.to(x.dtype)


class DropoutKernels(Protocol):
    def dropout(
        self, epilogue: Epilogue, x: Tensor, grad: Tensor | None, out: Tensor, first: int = 0
    ) -> None:
        """out = epilogue(x), or given `grad`, the gradient in x. All are contiguous, in any shape.

        x starts at element `first` of the mask.
        """

    def rectify(
        self, epilogue: Epilogue, x: Tensor, passes: Tensor, out: Tensor, is_gradient: bool
    ) -> None:
        """`dropout` for a ReLU, which sets a bit of `passes` wherever x is above 0 or NaN.

        `passes` is int32, with element i at bit i % 32 of word i // 32. With `is_gradient`, x is
        the gradient in the result, and those bits are read.
        """


dropout_kernels: Switch[DropoutKernels] = Switch(__name__)
