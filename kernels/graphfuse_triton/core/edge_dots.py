"""A dot product along each edge, which is the gradient in its weight."""

import triton.language as tl
from torch import Tensor

from graphfuse._core.tensors import compute_dtype

from . import runtime
from .tiles import load_rows


@runtime.kernel("at_target", "at_source", "peaks")
def edge_dots_kernel(
    at_target: tl.tensor,
    at_source: tl.tensor,
    peaks: tl.tensor,
    factors: tl.tensor,
    targets: tl.tensor,
    sources: tl.tensor,
    out: tl.tensor,
    num_dots: tl.int64,
    first_program: tl.int64,
    HEADS: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    DOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    dot = (tl.program_id(0).to(tl.int64) + first_program) * DOTS + tl.arange(0, DOTS)
    live, edge, head = dot < num_dots, dot // HEADS, dot % HEADS
    target = tl.load(targets + edge, live, 0).to(tl.int64) * HEADS + head
    source = tl.load(sources + edge, live, 0).to(tl.int64) * HEADS + head
    products = tl.full((DOTS, COLUMNS), 0, out.dtype.element_ty)
    for first in range(0, TARGET_STRIDE, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        left = load_rows(at_target, target, live, column, TARGET_STRIDE)
        right = load_rows(at_source, source, live, column, SOURCE_STRIDE)
        if peaks is not None:
            message = right * tl.load(factors + dot, live, 0.0)[:, None]
            peak = load_rows(peaks, target, live, column, TARGET_STRIDE)
            left = tl.where(message < peak, 0.0, left)
        products += left * right
    tl.store(out + dot, tl.sum(products, 1), live)


def edge_dots(
    edges: Tensor,
    at_target: Tensor,
    at_source: Tensor,
    heads: int = 1,
    peaks: Tensor | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    """[E * heads]: <at_target[target], at_source[source]>, with a row for each node and head.

    With `peaks`, like `at_target`, a column counts unless factors * at_source lies below its peak.
    """
    num_dots = edges.shape[1] * heads
    out = at_target.new_empty(num_dots, dtype=compute_dtype(at_target.dtype))
    if num_dots == 0:
        return out
    at_target, at_source = runtime.aligned(at_target), runtime.aligned(at_source)
    tile = runtime.tile_for("stream", at_target, num_dots, at_target.shape[1])
    runtime.launch_in_parts(
        edge_dots_kernel,
        tile.grid(num_dots, 1)[0],
        out.device,
        at_target=at_target,
        at_source=at_source,
        peaks=None if peaks is None else runtime.aligned(peaks),
        factors=factors,
        targets=edges[1].contiguous(),
        sources=edges[0].contiguous(),
        out=out,
        num_dots=num_dots,
        HEADS=heads,
        TARGET_STRIDE=at_target.shape[1],
        SOURCE_STRIDE=at_source.shape[1],
        DOTS=tile.rows,
        COLUMNS=tile.columns,
        **tile.options,
    )
    return out
