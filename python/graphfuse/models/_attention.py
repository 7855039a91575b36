"""One layer of GATv2's attention, over features that are projected already."""

import math

import torch
from torch import Tensor, nn

from .._core.public import public
from .._graph import intake
from .._ops.attention.api import attend, draw_settings
from .._ops.attention.spec import Inputs


@public("graphfuse.models")
class Attention(nn.Module):
    """Every node gets one self loop. The `state_dict` is that of PyG's GATv2Conv."""

    def __init__(self, channels: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.dropout, width = dropout, channels // heads
        bound = math.sqrt(6 / (heads + width))  # Glorot's
        self.att = nn.Parameter(torch.empty(1, heads, width).uniform_(-bound, bound))

    @staticmethod
    def of(stored: nn.Module) -> "Attention":
        """In place of the GATv2Conv that an older pickle holds."""
        layer = Attention.__new__(Attention)
        nn.Module.__init__(layer)
        layer.dropout, layer.att = stored.dropout, stored.att  # type: ignore[assignment]
        return layer.train(stored.training)

    def forward(self, x: tuple[Tensor, Tensor], graph: object) -> Tensor:
        source, target = (end.unflatten(1, self.att.shape[1:]) for end in x)
        (options := intake.options_of(graph)).check_layer(self, ..., True)
        options._replace(self_loops=...).check_unused("GATv2")
        edges = intake.edges_for(source, graph, intake.Need.square(x[0]))
        intake.check_unweighted("GATv2", edges)
        inputs = Inputs(source, None, target, self.att[0], None, None)
        settings = draw_settings("gatv2", source, 0.2, self.dropout if self.training else 0.0)
        return attend(inputs, edges, settings, new_loops=True)[0].flatten(1)
