"""ReLU and dropout in one pass, which keeps a bit for each element; and the gradient from those."""

import triton
import triton.language as tl
from torch import Tensor

from graphfuse._ops.dropout.spec import Epilogue

from ..core import runtime
from ..core.tiles import rounded
from .epilogue import apply_epilogue, load_mask, mask_arguments


@triton.jit
def _on_words(
    x: tl.tensor,
    passes: tl.tensor,
    out: tl.tensor,
    word: tl.tensor,  # [R]
    live: tl.tensor,  # [R]
    length: tl.tensor,  # the elements of each word; None for all 32
    mask: tl.tensor,
    IS_GRADIENT: tl.constexpr,
) -> None:
    bit = tl.arange(0, 32)[None, :]
    index = word[:, None] * 32 + bit
    inside = live[:, None] if length is None else live[:, None] & (bit < length)
    value = tl.load(x + index, inside, 0.0)
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    if IS_GRADIENT:
        is_passed = (tl.load(passes + word, live, 0)[:, None] >> bit) & 1 != 0
        value = tl.where(is_passed, apply_epilogue(value, None, index, mask, None), 0.0)
    else:
        tl.store(passes + word, tl.sum(tl.where(value <= 0, 0, 1 << bit), 1), live)
        value = apply_epilogue(value, None, index, mask, "relu")
    tl.store(out + index, rounded(value, out.dtype.element_ty), inside)


@runtime.kernel("x", "out")
def rectify_kernel(
    x: tl.tensor,
    passes: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    seed: tl.tensor,
    host_seed: tl.int64,
    threshold: tl.int32,
    kept_scale: tl.float64,
    IS_GRADIENT: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    mask = None if seed is None else load_mask(seed, host_seed, threshold, kept_scale)
    # Whole words come first, as whole rows do in elementwise.py.
    word = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    _on_words(x, passes, out, word, word < count // 32, None, mask, IS_GRADIENT)
    if tl.program_id(0) == 0:
        last = count // 32 + tl.arange(0, 1).to(tl.int64)
        _on_words(x, passes, out, last, last * 32 < count, count % 32, mask, IS_GRADIENT)


def rectify(epilogue: Epilogue, x: Tensor, passes: Tensor, out: Tensor, is_gradient: bool) -> None:
    tile = runtime.tile_for("stream", x, len(passes), 32)
    runtime.launch(
        rectify_kernel,
        tile.grid(len(passes), 1),
        x.device,
        x=x,
        passes=passes,
        out=out,
        count=x.numel(),
        **mask_arguments(epilogue.p, epilogue.seed, x.device),
        IS_GRADIENT=is_gradient,
        WORDS=tile.rows,
        **tile.options,
    )
