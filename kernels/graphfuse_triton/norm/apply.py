"""The streaming pass that applies ResNorm or its gradient: a shift and a scale for each row."""

import triton.language as tl
from torch import Tensor

from graphfuse._ops.dropout.spec import NO_EPILOGUE, Epilogue

from ..core import runtime
from ..core.tiles import load_rows, map_rows, store_rows
from ..dropout.epilogue import apply_epilogue, epilogue_arguments, load_mask


@runtime.kernel("x", "grad", "total", "out")
def affine_kernel(
    x: tl.tensor,
    affine: tl.tensor,
    grad: tl.tensor,
    grad_affine: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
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
    index = row[:, None] * WIDTH + column
    mask = None if seed is None else load_mask(seed, host_seed, threshold, kept_scale)
    stored = load_rows(x, row, live, column, WIDTH)
    value = map_rows(stored, row, live, affine, num_nodes)
    if grad is None:
        value = apply_epilogue(value, None, index, mask, ACTIVATION)
    else:
        normalized = map_rows(stored, row, live, grad_affine, num_nodes)
        incoming = load_rows(grad, row, live, column, WIDTH)
        incoming = apply_epilogue(normalized, incoming, index, mask, ACTIVATION)
        value += tl.load(grad_affine + num_nodes + row, live, 0.0)[:, None] * incoming
    if total is not None:
        so_far = load_rows(total, row, live, column, WIDTH)
        store_rows(total, row, live, column, so_far + value, WIDTH)
    store_rows(out, row, live, column, value, WIDTH)


def affine(
    x: Tensor,
    affine: Tensor,
    out: Tensor,
    grad: Tensor | None = None,
    grad_affine: Tensor | None = None,
    total: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    """out = epilogue(affine(x)).

    Given `grad`, out is instead affine(x) plus the gradient in x of epilogue(grad_affine(x)), and
    is added to `total`.
    """
    num_nodes, width = x.shape
    tile = runtime.tile_for("stream", x, num_nodes, width, not epilogue.is_identity())
    runtime.launch(
        affine_kernel,
        tile.grid(num_nodes, width),
        x.device,
        x=x,
        affine=affine,
        grad=grad,
        grad_affine=grad_affine,
        total=total,
        out=out,
        num_nodes=num_nodes,
        **epilogue_arguments(epilogue, x.device),
        WIDTH=width,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        **tile.options,
    )
