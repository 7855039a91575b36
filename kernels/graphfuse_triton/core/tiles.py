"""Device functions that move tiles between storage and registers.

Per-row values are loaded as [R] and widened afterwards: given [R, 1], Triton 3.6 repeats the load
for each column that a thread holds.
"""

import triton
import triton.language as tl

from . import runtime

_INTERPRETED = tl.constexpr(runtime.INTERPRETED)


@triton.jit
def load_rows(
    x: tl.tensor,
    row: tl.tensor,  # [R]
    live: tl.tensor,  # [R]
    column: tl.tensor,  # [1, C]
    STRIDE: tl.constexpr,
    affine: tl.tensor = None,
    num_nodes: tl.tensor = None,
    EVICT: tl.constexpr = None,
) -> tl.tensor:
    """x[row, column] in float32 or float64, after `map_rows` if there is an `affine`.

    Rows that are not `live` are exactly zero.
    """
    entry = x + row[:, None].to(tl.int64) * STRIDE + column
    value = tl.load(entry, live[:, None] & (column < STRIDE), 0.0, eviction_policy=EVICT)
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    if affine is not None:
        value = map_rows(value, row, live, affine, num_nodes)
    return value


@triton.jit
def map_rows(
    value: tl.tensor, row: tl.tensor, live: tl.tensor, affine: tl.tensor, num_nodes: tl.tensor
) -> tl.tensor:
    """(value - center[row]) * scale[row] + offset[row], for a [3, N] table."""
    center = tl.load(affine + row, live, 0.0)
    scale = tl.load(affine + num_nodes + row, live, 0.0)
    offset = tl.load(affine + num_nodes + num_nodes + row, live, 0.0)
    return tl.fma(value - center[:, None], scale[:, None], offset[:, None])


@triton.jit
def rounded(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and tl.bfloat16 == DTYPE:
        # The interpreter's cast truncates, so round the bits as a GPU would.
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        nearest = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        nearest = value.to(DTYPE)
    return nearest


@triton.jit
def store_rows(
    out: tl.tensor,
    row: tl.tensor,  # [R]
    live: tl.tensor,  # [R]
    column: tl.tensor,  # [1, C]
    value: tl.tensor,  # [R, C]
    STRIDE: tl.constexpr,
    EVICT: tl.constexpr = None,
    WIDTH: tl.constexpr = None,
) -> tl.tensor:
    """Round `value` to nearest, store it, and return it as stored. A row ends at WIDTH if given."""
    END: tl.constexpr = STRIDE if WIDTH is None else WIDTH
    stored = rounded(value, out.dtype.element_ty)
    entry = out + row[:, None].to(tl.int64) * STRIDE + column
    tl.store(entry, stored, live[:, None] & (column < END), eviction_policy=EVICT)
    return stored.to(value.dtype)
