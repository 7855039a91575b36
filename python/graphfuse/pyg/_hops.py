"""The layers with a linear map for each power of P."""

import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptTensor

from .._ops.propagate.spec import ONE_HOP, Schedule
from ._linear import add_bias, add_linear, all_commute, own_result
from ._normalized import NormalizedLayer, Propagation
from ._obstacles import in_signs


class _MapPerHop(NormalizedLayer):
    """As in PyG, each of `lins` but the first is called past its hooks."""

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: OptTensor = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._pyg_forward(x, edge_index, edge_weight)
        if not self._fuses(x, edge_index, edge_weight):
            return self._pyg_forward(x, edge_index, edge_weight)
        run = self._propagation(x, edge_index, edge_weight)
        dtype = self._weight_dtype(x, edge_index, edge_weight)
        return add_bias(self._combine(x, run, dtype), self.bias)

    def _obstacle(self, x: Tensor, adjacency: Adj, edge_weight: OptTensor) -> str | None:
        reason = super()._obstacle(x, adjacency, edge_weight)
        return reason or (in_signs(adjacency, edge_weight) if self._options()[0] else None)

    def _combine(self, x: Tensor, run: Propagation, dtype: torch.dtype | None) -> Tensor:
        raise NotImplementedError


class TAGConv(_MapPerHop, pyg.TAGConv):
    """PyG's `TAGConv`: sum_k P^k x W_k. It propagates at the smaller of its two widths."""

    __module__ = "graphfuse.pyg"

    def _combine(self, x: Tensor, run: Propagation, dtype: torch.dtype | None) -> Tensor:
        lins = list(self.lins)
        if self.out_channels < x.shape[-1] and all_commute(lins, x, dtype):
            out = own_result(lins[-1], x)
            for lin in lins[-2::-1]:  # Horner's rule
                out = add_linear(run(out, ONE_HOP), lin, x, lin)
            return out
        out = own_result(lins[0], x)
        for lin in lins[1:]:
            x = run(x, ONE_HOP)
            out = add_linear(out, lin, x, lin.forward)
        return out


class MixHopConv(_MapPerHop, pyg.MixHopConv):
    """PyG's `MixHopConv`: P^p x W_p for each of the `powers`, side by side."""

    __module__ = "graphfuse.pyg"

    def _combine(self, x: Tensor, run: Propagation, dtype: torch.dtype | None) -> Tensor:
        lins, powers = list(self.lins), list(self.powers)
        # Once projected, the powers cannot share their hops.
        narrows = min(powers) >= 0 and sum(powers) * self.out_channels < max(powers) * x.shape[-1]
        if narrows and all_commute([lins[p] for p in powers], x, dtype):
            outs = [own_result(lins[p], x) for p in powers]
            for i, p in enumerate(powers):
                if p:
                    outs[i] = run(outs[i], Schedule([0.0] * p + [1.0]))
            return torch.cat(outs, dim=-1)
        outs = [lins[0](x)]
        for lin in lins[1:]:
            x = run(x, ONE_HOP)
            outs.append(lin.forward(x))
        return torch.cat([outs[p] for p in powers], dim=-1)
