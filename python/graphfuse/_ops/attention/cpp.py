"""`AttentionKernels` on the CPU: choose a layout, allocate the results, call csrc/attention/."""

import ctypes
from collections.abc import Callable

from torch import Tensor

from ..._core import cpp
from ..._core.tensors import cast, compute_dtype, empty, widened
from ..._graph.cpp import layout_of
from ..._graph.structure import Adjacency, Size
from ..propagate.cpp import CACHES
from .spec import KINDS, Inputs, Kept, Settings, differentiated, keeps_tilt

_forward, _by_source, _by_target = (
    cpp.kernel(f"attention_{name}") for name in ("forward", "by_source", "by_target")
)
_SEGMENT = 8  # edges per row and block that repay the steps that each such segment takes
_LEAST_ROWS = 256
_LAST_LEVEL_BYTES = 32 << 20
_WIDEST_NARROW_HEAD = 8  # as in csrc/attention/api.h


class _Attention(ctypes.Structure):
    """`Attention` of csrc/attention/api.h."""

    _fields_ = (
        ("integers", ctypes.c_int64 * 5),
        ("numbers", ctypes.c_double * 3),
        ("tensors", ctypes.c_void_p * 19),
    )


cpp.check_size(_Attention, "attention_size")


def block_rows(size: Size, num_edges: int, row_bytes: int) -> int:
    """The columns in a block that stays in L2, or 0 if the graph is too small or too sparse."""
    rows = min(max(CACHES.l2 // 2 // row_bytes, 1), 1 << 16)
    blocks = -(-size[0] // rows)
    is_shared = size[1] >= _LEAST_ROWS  # threads share blocks by their rows, and rows by spans
    return rows if blocks > 2 and is_shared and num_edges >= _SEGMENT * blocks * size[1] else 0


def is_narrow(heads: int, width: int) -> bool:
    """Whether the lanes of a vector should be heads, and not one head's columns.

    Each pass then serves many heads. With fewer than these, the idle lanes cost as much.
    """
    return width <= _WIDEST_NARROW_HEAD and heads >= (4 if width <= 4 else 5)


def _run(
    kernel: Callable[..., None],
    adjacency: Adjacency,
    inputs: Inputs,
    settings: Settings,
    kept: Kept | None,
    results: tuple[Tensor, Tensor | None],
    gradients: Inputs | None = None,
) -> None:
    structure, transposed = adjacency.structure, kernel is _by_source
    (value, *_, edge_attr, edge_proj), (_, heads, width) = inputs, inputs.value.shape
    kind, factor, p, seed, edge_p, edge_seed = settings
    size = structure.size[::-1] if transposed else structure.size
    narrow = is_narrow(heads, width)
    # A narrow record has a vector of heads for each column of two operands, and three more.
    row_bytes = 64 * (2 * width + 3) if narrow else width * value.element_size()
    # A power of two, so that layers of similar widths share their layouts.
    row_bytes = max(128, 1 << (row_bytes - 1).bit_length())
    options = block_rows(size, structure.edges.shape[1], row_bytes), 0, False
    needs_ids = any(x is not None for x in (seed, edge_seed, edge_attr, results[1]))
    layout = layout_of(structure, transposed, options, needs_ids, heads)

    streams = size[1] * heads * width * value.element_size() >= _LAST_LEVEL_BYTES
    features = 0 if edge_proj is None else len(edge_proj)
    integers = KINDS.index(kind), heads, features, streams, narrow
    tensors = seed, edge_seed, *inputs, *(kept or [None] * 3), *results, *(gradients or ())
    attention = _Attention(integers, (factor, p, edge_p), tuple(map(cpp.address, tensors)))
    kernel((size[1], width), value.dtype, layout, attention)


def _in_one_dtype(inputs: Inputs) -> Inputs:
    dtype = compute_dtype(inputs.value.dtype)
    return inputs.map(lambda x: x if x.dtype is dtype else empty(x, dtype=dtype).copy_(x))


def forward(
    adjacency: Adjacency, inputs: Inputs, settings: Settings, keep: bool, wants_scores: bool
) -> tuple[Tensor, Tensor | None, Kept | None]:
    wide, (_, heads, width), kept = _in_one_dtype(inputs), inputs.value.shape, None
    out = empty(wide.value, len(inputs.target), heads, width)
    scores = empty(out, adjacency.structure.edges.shape[1], heads) if wants_scores else None
    if keep:
        tilt = empty(out) if keeps_tilt(inputs, settings, wants_scores) else None
        kept = Kept(empty(out), empty(out, len(out), heads, 2), tilt)
    _run(_forward, adjacency, wide, settings, kept, (out, scores))
    return cast(out, inputs.value.dtype), scores, kept


def backward(
    adjacency: Adjacency,
    inputs: Inputs,
    settings: Settings,
    kept: Kept,
    grad: Tensor,
    d_scores: Tensor | None,
    for_attr: bool,
    for_proj: bool,
) -> Inputs:
    wide = _in_one_dtype(inputs)
    found = differentiated(wide, for_attr, for_proj).map(empty)
    problem = adjacency, wide, settings, kept, (widened(grad), d_scores), found
    _run(_by_source, *problem)
    if kept.tilt is None:
        _run(_by_target, *problem)
    return found
