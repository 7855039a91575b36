"""The sums of the pieces of long rows, which a step then adds up."""

import triton.language as tl
from torch import Tensor

from graphfuse._core.tensors import compute_dtype

from ..core import runtime
from ..core.edge_loop import add_ways, fold
from ..core.gather import Terms, add_terms, read_term
from ..core.tiles import store_rows
from ..graph.walk import Walk, locate


@runtime.kernel("z", "out")
def sum_pieces_kernel(
    z: tl.tensor,
    affine: tl.tensor,
    weight: tl.tensor,
    source_scale: tl.tensor,
    out: tl.tensor,
    neighbours: tl.tensor,
    edge_bounds: tl.tensor,
    piece_bounds: tl.tensor,
    owners: tl.tensor,
    num_places: tl.int32,
    piece: tl.int32,
    num_sources: tl.int64,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    WAYS: tl.constexpr,
) -> None:
    position = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = position < num_places
    place = locate(position, live, edge_bounds, piece, piece_bounds, owners, None)
    total = fold(
        tl.full((WAYS * ROWS, COLUMNS), 0, out.dtype.element_ty),
        Terms(z, column, STRIDE, source_scale, affine, num_sources), read_term, add_terms,
        place.edges, NEIGHBOURS, WAYS, neighbours, weight,
    )  # fmt: skip
    store_rows(out, place.row, live, column, add_ways(total, WAYS), STRIDE)


def sum_pieces(
    z: Tensor, walk: Walk, weight: Tensor | None, source_scale: Tensor | None, affine: Tensor | None
) -> Tensor:
    """[pieces, D] in float32 or float64, for a `runtime.aligned` z."""
    num_sources, stride = z.shape
    out = z.new_empty(walk.num_places, stride, dtype=compute_dtype(z.dtype))
    tile = runtime.tile_for("gather", z, num_sources, stride)
    runtime.launch(
        sum_pieces_kernel,
        tile.grid(walk.num_places, stride),
        z.device,
        z=z,
        affine=affine,
        weight=weight,
        source_scale=source_scale,
        out=out,
        neighbours=walk.neighbours,
        edge_bounds=walk.edge_bounds,
        piece_bounds=walk.piece_bounds,
        owners=walk.owners,
        num_places=walk.num_places,
        piece=walk.piece,
        num_sources=num_sources,
        STRIDE=stride,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        NEIGHBOURS=tile.neighbours,
        WAYS=tile.ways,
        **tile.options,
    )
    return out
