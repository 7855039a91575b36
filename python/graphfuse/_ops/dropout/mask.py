"""The dropout mask: a hash of a seed and an element's index, which every back end repeats.

Nothing is stored but the seed. The index counts elements in row-major order, whatever the strides.
"""

import hashlib
import struct

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ... import _torch

_SEEDS = 1 << 62
_WORD = 0xFFFFFFFF
_STRIDE = 0x61C88647  # from the golden ratio: neighbours start far apart
# With two rounds, elements at a few distances such as 525,175 would be correlated by 0.5%.
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97, 0x31848BAB)


def draw_seed(x: Tensor) -> Tensor:
    """One int64 from torch's generator for the device of x."""
    if torch.compiler.is_compiling() and _torch.may_recompute_anything():
        # Backward would draw the seed again. In a checkpoint it first restores the generator.
        return checkpoint(_drawn_on_device, x.new_empty(0), use_reentrant=False)
    if not x.is_cuda or _torch.is_traced(x) or _torch.is_capturing(x):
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
    index = torch.arange(first, first + x.numel(), device=x.device).view(x.shape)
    return (hashed(seed, index) >= threshold(p)).to(x.dtype) * kept_scale(p)
