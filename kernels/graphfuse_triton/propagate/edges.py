"""One number for each edge: the gradient in its weight, or its dropout scale."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfuse._precision import compute_dtype

from ..core import runtime
from ..core.tiles import load_rows


@runtime.kernel("at_target", "at_source")
def edge_dots_kernel(
    at_target: tl.tensor,
    at_source: tl.tensor,
    targets: tl.tensor,
    sources: tl.tensor,
    out: tl.tensor,
    num_edges: tl.int64,
    first_program: tl.int64,
    TARGET_STRIDE: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    EDGES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    edge = (tl.program_id(0).to(tl.int64) + first_program) * EDGES + tl.arange(0, EDGES)
    live = edge < num_edges
    target, source = tl.load(targets + edge, live, 0), tl.load(sources + edge, live, 0)
    products = tl.full((EDGES, COLUMNS), 0, out.dtype.element_ty)
    for first in range(0, TARGET_STRIDE, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        left = load_rows(at_target, target, live, column, TARGET_STRIDE)
        products += left * load_rows(at_source, source, live, column, SOURCE_STRIDE)
    tl.store(out + edge, tl.sum(products, 1), live)


def edge_dots(edges: Tensor, at_target: Tensor, at_source: Tensor) -> Tensor:
    """[E]: <at_target[target], at_source[source]>."""
    num_edges = edges.shape[1]
    out = at_target.new_empty(num_edges, dtype=compute_dtype(at_target.dtype))
    if num_edges == 0:
        return out
    at_target, at_source = runtime.aligned(at_target), runtime.aligned(at_source)
    tile = runtime.tile_for("stream", at_target, num_edges, at_target.shape[1])
    runtime.launch_in_parts(
        edge_dots_kernel,
        tile.grid(num_edges, 1)[0],
        out.device,
        at_target=at_target,
        at_source=at_source,
        targets=edges[1].contiguous(),
        sources=edges[0].contiguous(),
        out=out,
        num_edges=num_edges,
        TARGET_STRIDE=at_target.shape[1],
        SOURCE_STRIDE=at_source.shape[1],
        EDGES=tile.rows,
        COLUMNS=tile.columns,
        **tile.options,
    )
    return out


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
