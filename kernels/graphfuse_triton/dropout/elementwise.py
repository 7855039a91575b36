"""Activation and dropout, or their gradient, in one pass over the elements."""

import triton
import triton.language as tl
from torch import Tensor

from graphfuse._ops.dropout.spec import Epilogue

from ..core import runtime
from ..core.tiles import load_rows, store_rows
from .epilogue import apply_epilogue, epilogue_arguments, load_mask

_COLUMNS = 128  # the elements are read as rows of this many, whatever the shape


@triton.jit
def _on_rows(
    x: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    mask: tl.tensor,
    STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    column = tl.arange(0, STRIDE)[None, :]
    value = load_rows(x, row, live, column, STRIDE)
    incoming = None if grad is None else load_rows(grad, row, live, column, STRIDE)
    index = first + row[:, None] * STRIDE + column
    value = apply_epilogue(value, incoming, index, mask, ACTIVATION)
    store_rows(out, row, live, column, value, STRIDE)


@runtime.kernel("x", "grad", "out")
def epilogue_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    seed: tl.tensor,
    host_seed: tl.int64,
    threshold: tl.int32,
    kept_scale: tl.float64,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    mask = None if seed is None else load_mask(seed, host_seed, threshold, kept_scale)
    # A bound that may fall within a vector would rule out 128-bit loads. So whole rows come first,
    # and then what is left over, as rows of one element.
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < count // COLUMNS
    _on_rows(x, grad, out, row, live, first, mask, COLUMNS, ACTIVATION)
    if tl.program_id(0) == 0:
        rest = count // COLUMNS * COLUMNS + tl.arange(0, COLUMNS).to(tl.int64)
        _on_rows(x, grad, out, rest, rest < count, first, mask, 1, ACTIVATION)


def dropout(
    epilogue: Epilogue, x: Tensor, grad: Tensor | None, out: Tensor, first: int = 0
) -> None:
    num_rows = max(x.numel() // _COLUMNS, 1)
    tile = runtime.tile_for("stream", x, num_rows, _COLUMNS)
    runtime.launch(
        epilogue_kernel,
        (-(-num_rows // tile.rows), 1),
        x.device,
        x=x,
        grad=grad,
        out=out,
        first=first,
        count=x.numel(),
        **epilogue_arguments(epilogue, x.device),
        ROWS=tile.rows,
        COLUMNS=_COLUMNS,
        **tile.options,
    )
