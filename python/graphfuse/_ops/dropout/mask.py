"""The dropout mask: a hash of a seed and an element's index, which every back end repeats.

Nothing is stored but the seed. The index counts elements in row-major order, whatever the strides.
"""

import torch
from torch import Tensor

from ... import _torch

_SEEDS = 1 << 62
_WORD = 0xFFFFFFFF
_STRIDE = 0x61C88647  # from the golden ratio: neighbours start far apart
# With two rounds, elements at a few distances such as 525,175 would be correlated by 0.5%.
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97, 0x31848BAB)


def draw_seed(x: Tensor) -> Tensor:
    """One int64 from torch's generator.

    A GPU gets it from the CPU's, as a kernel argument, which spares a launch. Work that is recorded
    to run again must draw on the device.
    """
    is_eager_gpu = x.is_cuda and not (
        _torch.is_traced(x) or torch.cuda.is_current_stream_capturing()
    )
    low = _first_seed()
    return torch.randint(low, low + _SEEDS - 1, (), device="cpu" if is_eager_gpu else x.device)


@_torch.constant_when_compiled
def _first_seed() -> int:
    """Differs by rank, since ranks are often seeded alike to give them the same weights."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() * 0x9E3779B97F4A7C15 % _SEEDS if is_distributed else 0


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
