"""The dropout scale of each edge."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core import runtime


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    """A bijection on uint32."""
    bits = (bits ^ (bits >> 16)) * 0x45D9F3B
    bits = (bits ^ (bits >> 16)) * 0x45D9F3B
    return bits ^ (bits >> 16)


@runtime.kernel()
def dropout_kernel(
    seed: tl.tensor,
    out: tl.tensor,
    draw: tl.int64,
    threshold: tl.int64,
    scale: tl.float64,
    num_edges: tl.int64,
    EDGES: tl.constexpr,
) -> None:
    edge = tl.program_id(0).to(tl.int64) * EDGES + tl.arange(0, EDGES)
    state = tl.load(seed)
    key = _scramble(((state >> 32) + draw).to(tl.uint32))
    bits = _scramble(_scramble((edge ^ state).to(tl.uint32)) ^ key)
    kept = (bits >> 8).to(tl.int32) >= threshold
    value = tl.where(kept, tl.full((), scale, out.dtype.element_ty), 0.0)
    tl.store(out + edge, value, edge < num_edges)


def dropout_scales(seed: Tensor, draw: int, num_edges: int, p: float, dtype: torch.dtype) -> Tensor:
    """[E]: 0 with probability p, else 1 / (1 - p), from a hash of the seed, `draw` and edge."""
    out = seed.new_empty(num_edges, dtype=torch.promote_types(dtype, torch.float32))
    tile = runtime.tile_for("nodes", out, num_edges)
    if num_edges:
        runtime.launch(
            dropout_kernel,
            tile.grid(num_edges, 1),
            seed.device,
            seed=seed,
            out=out,
            draw=draw,
            threshold=round(p * (1 << 24)),
            scale=1 / (1 - p) if p < 1 else 0.0,
            num_edges=num_edges,
            EDGES=tile.rows,
            **tile.options,
        )
    return out.to(dtype)
