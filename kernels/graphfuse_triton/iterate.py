"""A polynomial in the graph's matrix by Horner's rule: one `step` for each power."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphfuse._primitives import Operator

from . import runtime
from .gather import column_sums
from .layout import Layout
from .step import Epilogue, fused_step


def iterate(
    matrix: Operator,
    layout: Layout,
    weight: Tensor | None,
    x: Tensor,
    coefficients: Sequence[float],
    eps: float | None,
) -> tuple[Tensor, Tensor | None]:
    """sum_k coefficients[k] M^k x for K >= 1, and its moments if `eps` is given.

    Between steps the rows are padded for 128-bit loads and already multiplied by `col_scale`, so
    an unweighted graph reads nothing for an edge but its source. Not so in float16, where
    dividing a hub's row by its degree would leave the range: there `col_scale` is gathered.
    """
    *gains, leading = coefficients
    width = x.shape[1]
    prescale = x.dtype != torch.float16
    h = z = runtime.aligned(x)
    spare = None
    sums = None if matrix.right is None else column_sums(h, matrix.right)[:, :width] * leading
    for power in reversed(range(len(gains))):
        first = z is h
        if power == 0:
            out = spare if spare is not None and spare.shape == x.shape else torch.empty_like(x)
            epilogue = Epilogue(eps=eps)
        else:
            out = torch.empty_like(h) if spare is None else spare
            epilogue = Epilogue(sum_by=matrix.right, prescale=prescale)
        moments, sums = fused_step(
            matrix._replace(gain=matrix.gain * leading) if first else matrix,
            layout,
            weight,
            z,
            out,
            width,
            epilogue,
            prescaled=prescale and not first,
            sums=sums,
            h=h if gains[power] else None,
            h_gain=gains[power],
        )
        z, spare = out, None if first else z
    return z, moments
