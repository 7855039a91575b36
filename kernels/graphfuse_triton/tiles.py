"""Device functions that move tiles between storage and registers."""

import triton
import triton.language as tl

from . import runtime

_INTERPRETED = tl.constexpr(runtime.INTERPRETED)


@triton.jit
def load_rows(
    x: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    affine: tl.tensor,
    num_nodes: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """(x[row, column] - center[row]) * scale[row] + offset[row] in float32 or float64.

    `affine` is [3, N], or None for x itself. Rows that are not `live` are exactly zero.
    """
    value = tl.load(x + row.to(tl.int64) * STRIDE + column, live & (column < STRIDE), 0.0)
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    if affine is not None:
        center = affine + row
        scale = center + num_nodes
        offset = scale + num_nodes
        value -= tl.load(center, live, 0.0)
        value = tl.fma(value, tl.load(scale, live, 0.0), tl.load(offset, live, 0.0))
    return value


@triton.jit
def store_rows(
    out: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    value: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Round `value` to nearest, store it, and return it as stored."""
    if _INTERPRETED and out.dtype.element_ty == tl.bfloat16:
        # The interpreter's cast truncates, so round the bits as a GPU would.
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        stored = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        stored = value.to(out.dtype.element_ty)
    tl.store(out + row.to(tl.int64) * STRIDE + column, stored, live & (column < STRIDE))
    return stored.to(value.dtype)
