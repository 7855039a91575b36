"""A few numbers for each row: its mean and NStd, or its dot products with a gradient.

A program that sees a whole row writes them at once. Otherwise it writes those of its column slab
to a [slabs, 2 or 3, N] table, which a per-node kernel merges.
"""

import triton
import triton.language as tl
from torch import Tensor

from graphfuse._core.tensors import compute_dtype
from graphfuse._ops.dropout.spec import NO_EPILOGUE
from graphfuse._ops.norm.spec import Norm

from ..core import runtime
from ..core.tiles import load_rows
from ..dropout.epilogue import apply_epilogue, epilogue_arguments, load_mask


@triton.jit
def _nstd(squares: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    variance = squares / WIDTH + tl.full((), eps, squares.dtype)
    return tl.sqrt(variance) if variance.dtype == tl.float64 else tl.sqrt_rn(variance)


@triton.jit
def _finite_or_zero(value: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(value) < float("inf"), value, 0.0)


@triton.jit
def _store_per_row(
    out: tl.tensor, value: tl.tensor, live: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """Stored as the first column of a tile, by the threads that hold it. For a store of shape [R],
    Triton would first pass the values through shared memory."""
    column = tl.arange(0, COLUMNS)[None, :]
    tl.store(out[:, None] + column, value[:, None], live[:, None] & (column == 0))


@triton.jit
def store_row_stats(
    stats: tl.tensor,
    value: tl.tensor,  # [R, C], slab `program_id(1)` of each row
    row: tl.tensor,  # [R]
    live: tl.tensor,  # [R]
    column: tl.tensor,  # [1, C]
    other: tl.tensor,
    other_mean: tl.tensor,
    eps: tl.tensor,
    num_nodes: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The moments of `value`; or, with c = other - other_mean, the sums of value, value * c, c."""
    slab = tl.program_id(1)
    inside = column < WIDTH
    if other is not None:
        centered = load_rows(other, row, live, column, WIDTH)
        centered -= tl.load(other_mean + row, live, 0.0)[:, None]
        first = tl.sum(tl.where(inside, value, 0.0), 1)
        second = tl.sum(tl.where(inside, value * centered, 0.0), 1)
        entry = stats + 3 * slab.to(tl.int64) * num_nodes + row
        third = tl.sum(tl.where(inside, centered, 0.0), 1)
        _store_per_row(entry + num_nodes + num_nodes, third, live, COLUMNS)
    else:
        # Averaging differences from the first element makes the mean of a constant row exact.
        pivot = _finite_or_zero(tl.sum(tl.where(column == slab * COLUMNS, value, 0.0), 1))
        count = tl.minimum(WIDTH - slab * COLUMNS, COLUMNS)
        first = pivot + tl.sum(tl.where(inside, value - pivot[:, None], 0.0), 1) / count
        centered = tl.where(inside, value - first[:, None], 0.0)
        second = tl.sum(centered * centered, 1)
        if WIDTH <= COLUMNS:
            second = _nstd(second, eps, WIDTH)
        entry = stats + 2 * slab.to(tl.int64) * num_nodes + row
    _store_per_row(entry, first, live, COLUMNS)
    _store_per_row(entry + num_nodes, second, live, COLUMNS)
    return first, second


@runtime.kernel()
def merge_slabs_kernel(
    slabs: tl.tensor,
    stats: tl.tensor,
    eps: tl.float64,
    num_nodes: tl.int64,
    MOMENTS: tl.constexpr,
    SLABS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    node = tl.program_id(0).to(tl.int64) * NODES + tl.arange(0, NODES)
    live = node < num_nodes
    stride = (2 if MOMENTS else 3) * num_nodes.to(tl.int64)
    first = tl.full((NODES,), 0, stats.dtype.element_ty)
    second = tl.full((NODES,), 0, stats.dtype.element_ty)
    if MOMENTS:
        pivot = _finite_or_zero(tl.load(slabs + node, live, 0.0))
        for slab in range(SLABS):
            count = tl.minimum(WIDTH - slab * COLUMNS, COLUMNS)
            first += count * (tl.load(slabs + slab * stride + node, live, 0.0) - pivot)
        first = pivot + first / WIDTH
        for slab in range(SLABS):
            count = tl.minimum(WIDTH - slab * COLUMNS, COLUMNS)
            entry = slabs + slab * stride + node
            gap = tl.load(entry, live, 0.0) - first
            second += tl.load(entry + num_nodes, live, 0.0) + count * gap * gap
        second = _nstd(second, eps, WIDTH)
    else:
        third = tl.full((NODES,), 0, stats.dtype.element_ty)
        for slab in range(SLABS):
            entry = slabs + slab * stride + node
            first += tl.load(entry, live, 0.0)
            second += tl.load(entry + num_nodes, live, 0.0)
            third += tl.load(entry + num_nodes + num_nodes, live, 0.0)
        tl.store(stats + num_nodes + num_nodes + node, third, live)
    tl.store(stats + node, first, live)
    tl.store(stats + num_nodes + node, second, live)


def _fields(eps: float | None) -> int:
    return 3 if eps is None else 2


def new_slab_stats(x: Tensor, num_slabs: int, eps: float | None) -> Tensor:
    """The table that `store_row_stats` fills."""
    return x.new_empty(_fields(eps) * num_slabs, x.shape[0], dtype=compute_dtype(x.dtype))


def merge_slabs(slabs: Tensor, width: int, columns: int, eps: float | None) -> Tensor:
    """[2, N] moments if `eps` is given, otherwise [3, N] dot products."""
    if width <= columns:
        return slabs
    num_nodes = slabs.shape[1]
    stats = slabs.new_empty(_fields(eps), num_nodes)
    tile = runtime.tile_for("nodes", slabs, num_nodes)
    runtime.launch(
        merge_slabs_kernel,
        tile.grid(num_nodes, 1),
        slabs.device,
        slabs=slabs,
        stats=stats,
        eps=eps or 0.0,
        num_nodes=num_nodes,
        MOMENTS=eps is not None,
        SLABS=len(slabs) // len(stats),
        WIDTH=width,
        COLUMNS=columns,
        NODES=tile.rows,
        **tile.options,
    )
    return stats


@runtime.kernel("x", "other")
def row_stats_kernel(
    x: tl.tensor,
    other: tl.tensor,
    other_mean: tl.tensor,
    other_affine: tl.tensor,  # what the activation saw was this map of `other`
    stats: tl.tensor,
    eps: tl.float64,
    num_nodes: tl.int64,
    seed: tl.tensor,
    host_seed: tl.int64,
    threshold: tl.int32,
    kept_scale: tl.float64,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = row < num_nodes
    value = load_rows(x, row, live, column, WIDTH)
    if other_affine is not None:
        mask = None if seed is None else load_mask(seed, host_seed, threshold, kept_scale)
        normalized = load_rows(other, row, live, column, WIDTH, other_affine, num_nodes)
        value = apply_epilogue(normalized, value, row[:, None] * WIDTH + column, mask, ACTIVATION)
    store_row_stats(
        stats, value, row, live, column, other, other_mean, eps, num_nodes, WIDTH, COLUMNS
    )


def moments(x: Tensor, eps: float) -> Tensor:
    return _row_stats(x, eps, None, None)


def row_dots(grad: Tensor, x: Tensor, moments: Tensor) -> Tensor:
    return _row_stats(grad, None, x, moments)


def grad_dots(norm: Norm, grad: Tensor, x: Tensor) -> Tensor:
    return _row_stats(grad, None, x, norm.moments, None if norm.epilogue.is_identity() else norm)


def _row_stats(
    x: Tensor,
    eps: float | None,
    other: Tensor | None,
    moments: Tensor | None,
    norm: Norm | None = None,
) -> Tensor:
    num_nodes, width = x.shape
    tile = runtime.tile_for("row_stats", x, num_nodes, width, norm is not None)
    grid = tile.grid(num_nodes, width)
    slabs = new_slab_stats(x, grid[1], eps)
    runtime.launch(
        row_stats_kernel,
        grid,
        x.device,
        x=x,
        other=other,
        other_mean=moments,
        other_affine=None if norm is None else norm.affine,
        stats=slabs,
        eps=eps or 0.0,
        num_nodes=num_nodes,
        **epilogue_arguments(NO_EPILOGUE if norm is None else norm.epilogue, x.device),
        WIDTH=width,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        **tile.options,
    )
    return merge_slabs(slabs, width, tile.columns, eps)
