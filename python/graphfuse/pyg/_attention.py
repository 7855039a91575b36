"""The three attention layers."""

from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, PairTensor, Size

from .._core.compat import is_eager
from .._ops.attention.spec import Inputs
from ._attention_base import AttendingLayer, Weights, count_targets
from ._linear import all_commute
from ._obstacles import EDGE_STAGES, STAGES, ends
from ._overloads import Overloaded, OverloadedWithSize

_FALSE_RETURNS_WEIGHTS = torch_geometric.__version__.startswith(("2.6.", "2.7."))
_LEAST_VALUES = 1 << 18  # that repay a few more calls of torch's


class _Scoring(AttendingLayer):
    """GATConv and GATv2Conv, which form their weights in `edge_update`."""

    _stages = STAGES | EDGE_STAGES

    def _wants_weights(self, flag: bool | None) -> bool:
        return isinstance(flag, bool) if _FALSE_RETURNS_WEIGHTS else bool(flag)

    def _residual(self, target: Tensor | None) -> Tensor | None:
        return None if self.res is None or target is None else self.res(target)

    def _finish(
        self, out: Tensor, weights: Weights, residual: OptTensor
    ) -> Tensor | tuple[Tensor, Weights]:
        for term in (residual, self.bias):
            out = out if term is None else out + term
        return out if weights is None else (out, weights)


class GATConv(OverloadedWithSize, _Scoring, pyg.GATConv):
    """PyG's `GATConv`."""

    __module__ = "graphfuse.pyg"
    _kind = "gat"

    def forward(
        self,
        x: Tensor | OptPairTensor,
        edge_index: Adj,
        edge_attr: OptTensor = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if torch.jit.is_scripting():
            return self._pyg_forward(x, edge_index, edge_attr, size, return_attention_weights)
        (source, target), wanted = ends(x), self._wants_weights(return_attention_weights)
        attr = None if self.lin_edge is None else edge_attr
        if not self._fuses(source, edge_index, target, size, attr, wanted):
            return self._pyg_forward(x, edge_index, edge_attr, size, return_attention_weights)
        residual, lin = self._residual(target), self.lin
        value = self._by_head((self.lin_src if lin is None else lin)(source))
        if lin is not None and isinstance(x, Tensor):
            scores = _both_scores(lin, x, value, self.att_src, self.att_dst)
        elif target is None:
            own = _scores(value, self.att_src)
            scores = own, own.new_zeros(count_targets(source, edge_index, size), self.heads)
        else:
            target = self._by_head((self.lin_dst if lin is None else lin)(target))
            scores = _scores(value, self.att_src), _scores(target, self.att_dst)
        nodes = Inputs(value.to(scores[0].dtype), scores[0], scores[1], None, None, None)
        return self._finish(*self._attend(nodes, edge_index, attr, wanted), residual)

    def _as_term(self, projected: Tensor) -> Tensor:
        return (projected * self.att_edge).sum(-1)


class GATv2Conv(Overloaded, _Scoring, pyg.GATv2Conv):
    """PyG's `GATv2Conv`."""

    __module__ = "graphfuse.pyg"
    _kind = "gatv2"

    def forward(
        self,
        x: Tensor | PairTensor,
        edge_index: Adj,
        edge_attr: OptTensor = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if torch.jit.is_scripting():
            return self._pyg_forward(x, edge_index, edge_attr, return_attention_weights)
        (source, target), wanted = ends(x), self._wants_weights(return_attention_weights)
        if not self._fuses(source, edge_index, target, None, edge_attr, wanted):
            return self._pyg_forward(x, edge_index, edge_attr, return_attention_weights)
        residual, value = self._residual(target), self._by_head(self.lin_l(source))
        is_shared = self.share_weights and isinstance(x, Tensor)
        target = value if is_shared else self._by_head(self.lin_r(target))
        dtype = torch.promote_types(value.dtype, self.att.dtype)  # they differ under autocast
        nodes = Inputs(value.to(dtype), None, target, self.att[0], None, None)
        return self._finish(*self._attend(nodes, edge_index, edge_attr, wanted), residual)

    def _in_operands(self, target: OptTensor, attr: OptTensor) -> str | None:
        if target is None:
            return "the targets have no features"
        if attr is not None and self.lin_edge is None:
            return "edge_attr was given without edge_dim"
        return None


class TransformerConv(Overloaded, AttendingLayer, pyg.TransformerConv):
    """PyG's `TransformerConv`."""

    __module__ = "graphfuse.pyg"
    _kind = "dot"

    def forward(
        self,
        x: Tensor | PairTensor,
        edge_index: Adj,
        edge_attr: OptTensor = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if torch.jit.is_scripting():
            return self._pyg_forward(x, edge_index, edge_attr, return_attention_weights)
        (source, target), wanted = ends(x), isinstance(return_attention_weights, bool)
        if not self._fuses(source, edge_index, target, None, edge_attr, wanted):
            return self._pyg_forward(x, edge_index, edge_attr, return_attention_weights)
        query, key = self._by_head(self.lin_query(target)), self._by_head(self.lin_key(source))
        value = self._by_head(self.lin_value(source))
        if value.is_cuda and value.dtype != torch.float64 and torch.is_autocast_enabled("cuda"):
            value = value.float()  # a GPU's autocast widens the sum in PyG's scores
        nodes = Inputs(value, key, query, None, None, None)
        out, weights = self._attend(nodes, edge_index, edge_attr, wanted)
        if self.root_weight:
            skip = self.lin_skip(target)
            if self.lin_beta is None:
                out = out + skip
            else:
                gate = self.lin_beta(torch.cat([out, skip, out - skip], -1)).sigmoid()
                out = gate * skip + (1 - gate) * out
        return out if weights is None else (out, weights)

    def _in_operands(self, target: OptTensor, attr: OptTensor) -> str | None:
        if target is None:
            return "the targets have no features"
        if (attr is None) != (self.lin_edge is None):
            return "only one of edge_attr and edge_dim was given"
        return None


def _both_scores(lin: pyg.Linear, x: Tensor, value: Tensor, *atts: Tensor) -> tuple[Tensor, ...]:
    """`_scores` of value = lin(x). One plain product with x is quicker than one for each head."""
    is_large = _is_large(value) and value.numel() >= x.numel()
    if not (is_large and x.element_size() > 2 and all_commute([lin], x, atts[0].dtype)):
        return tuple([_scores(value, att) for att in atts])
    att = torch.cat(atts)
    weight = (att[..., None] * lin.weight.view(*att.shape[1:], -1)).sum(2)
    return (x @ weight.flatten(0, 1).t()).view(-1, *att.shape[:2]).unbind(1)


def _scores(x: Tensor, att: Tensor) -> Tensor:
    """[N, H]: the products of x, [N, H, C], with a vector for each head, [1, H, C]."""
    # In 16 bits the two ways round differently, so there the size must not choose.
    if x.is_cpu and x.dtype == att.dtype and (x.element_size() == 2 or _is_large(x)):
        return torch.bmm(att.transpose(0, 1), x.permute(1, 2, 0))[:, 0].t()
    # Autocast or TF32 would round a matmul's scores, and a GPU's is slow with so small a result.
    return (x * att).sum(-1)


def _is_large(x: Tensor) -> bool:
    return x.is_cpu and is_eager(x) and x.numel() >= _LEAST_VALUES
