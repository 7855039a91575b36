"""ChebConv: Chebyshev polynomials of the scaled Laplacian, 2 L / lambda_max - I."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptTensor

from .._core import compat
from .._core.tensors import compute_dtype
from .._graph import formats, intake, snapshots
from .._graph.options import Rule
from .._graph.structure import Edges
from .._ops.propagate.spec import ONE_HOP
from ._base import FusedLayer
from ._linear import add_bias, add_linear, all_commute, own_result
from ._normalized import Propagation, propagation, read_square
from ._obstacles import in_size


class _Laplacian(NamedTuple):
    off_diagonal: Propagation
    diagonal: Tensor  # [N, 1]
    dtype: torch.dtype  # of PyG's weights

    def times(self, x: Tensor) -> Tensor:
        out = self.off_diagonal(x, ONE_HOP)
        return torch.addcmul(out, self.diagonal.to(out.dtype), x)


class ChebConv(FusedLayer, pyg.ChebConv):
    """PyG's `ChebConv`. It propagates at the smaller of its two widths."""

    __module__ = "graphfuse.pyg"

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_weight: OptTensor = None,
        batch: OptTensor = None,
        lambda_max: OptTensor = None,
    ) -> Tensor:
        if torch.jit.is_scripting():
            return self._pyg_forward(x, edge_index, edge_weight, batch, lambda_max)
        if not self._fuses(x, edge_index, edge_weight, batch, lambda_max):
            return self._pyg_forward(x, edge_index, edge_weight, batch, lambda_max)
        laplacian = self._laplacian(x, edge_index, edge_weight, batch, lambda_max)
        return add_bias(self._series(x, laplacian), self.bias)

    def _fuses(
        self, x: Tensor, adjacency: Adj, weight: OptTensor, batch: OptTensor, lambda_max: object
    ) -> bool:
        reason = self._obstacle(x, adjacency, weight) or in_size(x, adjacency)
        return self._decide(
            reason or self._in_scaling(x, weight, batch, lambda_max), x, adjacency, weight
        )

    def _in_scaling(
        self, x: Tensor, edge_weight: OptTensor, batch: OptTensor, lambda_max: object
    ) -> str | None:
        if isinstance(edge_weight, Tensor) and not edge_weight.is_floating_point():
            return "edge_weight is not floating-point"
        if isinstance(lambda_max, Tensor):
            is_wider = torch.promote_types(lambda_max.dtype, x.dtype) != x.dtype
            is_by_graph = batch is not None and lambda_max.dim() == 1
            if lambda_max.dim() and (is_wider or not (is_by_graph or lambda_max.shape == (1,))):
                return "lambda_max is not one number for each graph, in x's dtype"
        elif not (lambda_max is None or isinstance(lambda_max, (int, float))):
            return f"lambda_max is a {type(lambda_max).__name__}"
        return None

    def _laplacian(
        self,
        x: Tensor,
        adjacency: Adj,
        edge_weight: OptTensor,
        batch: OptTensor,
        lambda_max: OptTensor,
    ) -> _Laplacian:
        """PyG's Laplacian. Loops get the weight 0 and are not removed, so the layout stays."""
        intake.options_of(adjacency).check_layer(self, self.normalization, False)
        graph, is_few = read_square(self, x, adjacency, edge_weight, 1)
        if is_few and x.is_cpu:
            formats.check_ids(graph.pairs, graph.size)
        dtype = x.dtype if edge_weight is None else edge_weight.dtype
        row, column = graph.pairs.unbind()[:: 1 if self.flow == "source_to_target" else -1]
        is_edge, wide = row != column, compute_dtype(torch.promote_types(dtype, x.dtype))
        weight = (
            is_edge.to(wide) if graph.weight is None else graph.weight.to(wide).where(is_edge, 0)
        )
        degree = weight.new_zeros(x.shape[-2]).index_add(0, row, weight)

        diagonal = degree if self.normalization is None else torch.ones_like(degree)
        if self.normalization is not None:
            power = -0.5 if self.normalization == "sym" else -1.0
            is_zero = degree == 0
            scale = degree.masked_fill(is_zero, 1).pow(power).masked_fill(is_zero, 0)
            weight = weight * scale.index_select(0, row)
            weight = weight * scale.index_select(0, column) if power == -0.5 else weight
            weight = weight.where(is_edge, 0)  # a loop has no part in its node's NaN

        if lambda_max is None:
            lambda_max = 2 * torch.cat([-weight, diagonal]).max()
        elif not isinstance(lambda_max, Tensor):
            lambda_max = weight.new_full((), lambda_max)
        by_node = by_edge = lambda_max
        if lambda_max.numel() > 1:
            by_node = lambda_max[batch]
            by_edge = by_node.index_select(0, row)
        # Where lambda_max is 0, PyG's weights are NaN or infinite. The diagonal alone says so here.
        weight = (weight * (-2 / by_edge).nan_to_num(torch.nan, 0.0, 0.0)).to(wide)
        diagonal = (2 * diagonal / by_node).nan_to_num(torch.nan, 0.0, -torch.inf) - 1
        edges = graph.with_weight(weight)
        if graph.structure is not None and not compat.is_traced(weight):  # one copy for all hops
            edges = Edges.of(*snapshots.take_weight(graph.structure, weight))
        off_diagonal = propagation(edges._replace(rule=Rule(None, "none")), is_few, dtype)
        return _Laplacian(off_diagonal, diagonal[:, None], dtype)

    def _series(self, x: Tensor, laplacian: _Laplacian) -> Tensor:
        """sum_k T_k x W_k, where T_k = 2 L T_(k-1) - T_(k-2)."""
        lins = list(self.lins)
        if self.out_channels < x.shape[-1] and all_commute(lins, x, laplacian.dtype):
            last, before = own_result(lins[-1], x), None
            for k in range(len(lins) - 2, -1, -1):  # Clenshaw's recurrence
                step = _step(laplacian.times(last), before, 2 if k else 1)
                last, before = add_linear(step, lins[k], x, lins[k]), last
            return last
        out, last, before = own_result(lins[0], x), x, None
        for k, lin in enumerate(lins[1:]):
            last, before = _step(laplacian.times(last), before, 2 if k else 1), last
            out = add_linear(out, lin, last, lin.forward if k else lin)  # as PyG calls them
        return out


def _step(product: Tensor, before: Tensor | None, factor: int) -> Tensor:
    """factor * product - before, over `product`."""
    product = product if factor == 1 else product.mul_(factor)
    return product if before is None else product.sub_(before)
