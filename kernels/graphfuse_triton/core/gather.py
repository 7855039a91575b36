"""The combine that adds rows, and the sums that need nothing else."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from graphfuse._core.tensors import compute_dtype

from . import runtime
from .edge_loop import Tiles, add_ways, fold
from .runs import Runs, locate_run
from .tiles import load_rows, store_rows


class Terms(NamedTuple):
    """The term of an item with the far end j is its label * scale[j] * affine(x)[j].

    A factor that is None costs nothing.
    """

    x: tl.tensor
    column: tl.tensor  # [1, C]
    STRIDE: tl.constexpr
    scale: tl.tensor
    affine: tl.tensor
    num_sources: tl.tensor  # the columns of `affine`


@triton.jit
def read_term(terms: Terms, j: tl.tensor, weight: tl.tensor, live: tl.tensor) -> tl.tensor:
    rows = load_rows(terms.x, j, live, terms.column, terms.STRIDE, terms.affine, terms.num_sources)
    if terms.scale is not None:
        rows *= tl.load(terms.scale + j, live, 0.0)[:, None]
    if weight is not None:
        rows *= weight.to(rows.dtype)[:, None]
    return rows


@triton.jit
def add_terms(total: tl.tensor, operands: "NamedTuple", terms: "Tiles") -> tl.tensor:
    """A round is summed on its own first, so that the long sum is rounded less often."""
    part = terms[0]
    for n in tl.static_range(1, len(terms)):
        part += terms[n]
    return total + part


@triton.jit
def add_pieces(
    total: tl.tensor,
    pieces: tl.tensor,
    column: tl.tensor,
    stretch: "Tiles",
    STRIDE: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    WAYS: tl.constexpr,
) -> tl.tensor:
    """`total` plus the sums of each row's pieces, which an earlier launch has left in `pieces`.

    A hub may have thousands of pieces, so they are added in float64.
    """
    if pieces is not None:
        total = fold(
            total.to(tl.float64), Terms(pieces, column, STRIDE, None, None, None), read_term,
            add_terms, stretch, NEIGHBOURS, WAYS,
        ).to(total.dtype)  # fmt: skip
    return total


@runtime.kernel("x", "out")
def sum_runs_kernel(
    x: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    ids: tl.tensor,
    scale: tl.tensor,
    affine: tl.tensor,
    num_runs: tl.int64,
    num_items: tl.int64,
    span: tl.int64,
    num_sources: tl.int64,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    WAYS: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = fold(
        tl.full((WAYS * ROWS, COLUMNS), 0, out.dtype.element_ty),
        Terms(x, column, STRIDE, scale, affine, num_sources), read_term, add_terms,
        locate_run(run, num_runs, num_items, span, bounds), NEIGHBOURS, WAYS, ids,
    )  # fmt: skip
    store_rows(out, run, run < num_runs, column, add_ways(total, WAYS), STRIDE)


def sum_runs(
    x: Tensor, runs: Runs, scale: Tensor | None = None, affine: Tensor | None = None
) -> Tensor:
    """[runs, D] in float32 or float64: the sum of the `Terms` of a `runtime.aligned` x."""
    num_sources, stride = x.shape
    out = x.new_empty(runs.num_runs, stride, dtype=compute_dtype(x.dtype))
    tile = runtime.tile_for("gather", x, num_sources, stride)
    runtime.launch(
        sum_runs_kernel,
        tile.grid(runs.num_runs, stride),
        x.device,
        x=x,
        out=out,
        **runs._asdict(),
        scale=scale,
        affine=affine,
        num_sources=num_sources,
        STRIDE=stride,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        NEIGHBOURS=tile.neighbours,
        WAYS=tile.ways,
        **tile.options,
    )
    return out


def sum_levels(
    x: Tensor, levels: list[Runs], scale: Tensor | None = None, affine: Tensor | None = None
) -> Tensor:
    """`sum_runs` over each level of `split_runs` in turn."""
    sums = sum_runs(x, levels[0], scale, affine)
    return sum_runs(sums, levels[1]) if len(levels) > 1 else sums
