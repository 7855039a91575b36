"""The gradient in the edge weights, through the normalisation, in O(E) memory."""

import torch
from torch import Tensor

from ..._graph.structure import Adjacency
from .recurrence import Recurrence
from .spec import Operator, Step


class WeightGradient:
    """Collects dL/dP over the steps, then applies the chain rule once."""

    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence = recurrence
        self._structure = recurrence.matrix.adjacency.structure
        self._zeros = torch.zeros_like(recurrence.matrix.row_scale)
        self._on_edges = self._zeros.new_zeros(self._structure.edges.shape[1])
        self._on_loops = self._zeros.clone()
        self._on_inverse_degree = self._zeros.clone()

    def add(self, step: int, grad: Tensor, source: Tensor) -> None:
        """Account for one step, given the gradient in its result and the matrix it gathered."""
        recurrence, kernels = self._recurrence, self._recurrence.kernels
        row_dots, uncentered = recurrence.norm_kernels.row_dots, self._zeros[None]
        on_edges = kernels.edge_dots(self._structure.edges, grad, source)
        on_loops = row_dots(grad, source, uncentered)[1]
        if dropped := recurrence.dropout_scales(step):
            on_edges, on_loops = on_edges * dropped[0], on_loops * dropped[1]
        self._on_edges += on_edges
        self._on_loops += on_loops
        if recurrence.schedule.repels() and (share := recurrence.operator(step).right) is not None:
            ids = recurrence.groups.ids
            means = kernels.column_sums(source, share, recurrence.groups)
            centered = (source - (means if ids is None else means[ids])).to(source.dtype)
            self._on_inverse_degree += row_dots(grad, centered, uncentered)[1]

    def result(self, like: Tensor | None) -> Tensor:
        """The gradient, in the dtype of the weights `like`."""
        assert like is not None
        recurrence, matrix = self._recurrence, self._recurrence.matrix
        source, target = self._structure.edges
        row_scale = matrix.row_scale * recurrence.gain
        d_weight = self._on_edges * row_scale[target] * matrix.col_scale[source]
        if matrix.normalization is not None and matrix.adjacency.weight is not None:
            # Each entry of P is a power of its row's degree, and under "sym" of its column's.
            d_log_entry = Adjacency.of(self._structure, d_weight * matrix.adjacency.weight)
            d_log_inverse = self._line_sums(d_log_entry, transposed=False)
            if matrix.normalization == "sym":
                d_log_inverse = (d_log_inverse + self._line_sums(d_log_entry, transposed=True)) / 2
            d_log_inverse += self._on_loops * matrix.diagonal * recurrence.gain
            d_log_inverse += self._on_inverse_degree * matrix.inverse_degree * recurrence.push
            d_weight -= (d_log_inverse * matrix.inverse_degree)[target]
        return (d_weight if matrix.kept is None else d_weight * matrix.kept).to(like.dtype)

    def _line_sums(self, adjacency: Adjacency, *, transposed: bool) -> Tensor:
        # A gather rather than index_add, which is not deterministic on a GPU.
        ones, sums = torch.ones_like(self._zeros), torch.empty_like(self._zeros)
        operator = Operator(adjacency, transposed, 1.0, ones, ones)
        self._recurrence.kernels.step(operator, Step(ones[:, None], sums[:, None]))
        return sums
