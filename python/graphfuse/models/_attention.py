"""One layer of GATv2's attention, over features that are projected already."""

import importlib.util
import math
from typing import Any

import torch
from torch import Tensor, nn

import graphfuse as gf

from .._graph import derived, rectangular


def make_attention(channels: int, heads: int, dropout: float) -> nn.Module:
    """The drop-in `GATv2Conv` if PyG is there, since explainers see only PyG's kind of layer."""
    if importlib.util.find_spec("torch_geometric") is None:
        return Attention(channels, heads, dropout)
    from ..pyg import GATv2Conv

    layer = GATv2Conv(channels, channels // heads, heads, dropout=dropout, bias=False)
    layer.lin_l = layer.lin_r = nn.Identity()  # they would need the model's input dense
    return layer


class Attention(nn.Module):
    """The same function and `state_dict`, without PyG."""

    def __init__(self, channels: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.dropout, width = dropout, channels // heads
        bound = math.sqrt(6 / (heads + width))  # Glorot's
        self.att = nn.Parameter(torch.empty(1, heads, width).uniform_(-bound, bound))

    def forward(self, x: tuple[Tensor, Tensor], graph: Any) -> Tensor:
        source, target = (end.unflatten(1, self.att.shape[1:]) for end in x)
        given = rectangular.laid_out(source, graph, None, target.shape[0])
        edges = derived.with_new_loops(source, given).edges
        dropout = self.dropout if self.training else 0.0
        return gf.gatv2(source, target, self.att[0], edges, dropout=dropout).flatten(1)
