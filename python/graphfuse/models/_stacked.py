"""Models that stack ``relu(norm(convolution(x)))`` layers; the last has the norm but no ReLU."""

from typing import Any

import torch
from torch import Tensor, nn

import graphfuse as gf

from .._core import checks
from .._core.public import public
from .._graph import intake
from .._graph.formats import Batch
from ._attention import Attention
from ._base import NodeClassifier
from ._features import Features, project
from ._norms import make_norm, normalize


class _Stack(NodeClassifier):
    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        *,
        layers: int = 2,
        dropout: float = 0.5,
        norm: str = "none",
        e: float = 0.1,
        gamma: float = 0.5,
    ) -> None:
        if layers < 1:
            raise ValueError(f"layers must be at least 1, got {layers}")
        widths = [hidden_channels] * (layers - 1) + [out_channels]
        super().__init__([in_channels, *widths], dropout)
        self.norms = nn.ModuleList(make_norm(norm, width, e, gamma) for width in widths)

    def _aggregate(self, h: Tensor, graph: object, layer: int) -> Tensor:
        raise NotImplementedError

    def _logits(self, x: Features, graph: object, batch: Batch | None) -> Tensor:
        for layer, norm in enumerate(self.norms):
            h = self._aggregate(project(x, self.weights[layer]), graph, layer) + self.biases[layer]
            if layer + 1 < len(self.norms):
                x = self._activate(h, norm, batch)
        return normalize(norm, h, batch)


@public("graphfuse.models")
class GCN(_Stack):
    """Layers of ``P X W + b``, with P the symmetrically normalised adjacency with self loops.

    Args:
        in_channels, hidden_channels, out_channels: the widths. [N, in] gives logits [N, out].
        layers: their number.
        dropout: before each linear map.
        norm: one of `NORMS`, applied to each layer's output and to the logits.
        e, gamma: ResNorm's exponents.

    >>> model = models.GCN(16, 32, 4, layers=3, norm="resnorm")
    >>> model(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 4])
    """

    def _aggregate(self, h: Tensor, graph: object, layer: int) -> Tensor:
        return gf.propagate(h, graph)


@public("graphfuse.models")
class GCNStar(_Stack):
    """GCN with the GCN+ paper's first-order kernel (section 5.2, Theorem 2) in place of P:

    ``P + beta / (alpha + beta) * deg^-1 (N I - J)``, where ``beta = repulsion / N`` and J is all
    ones. The other arguments are `GCN`'s.

    >>> model = models.GCNStar(16, 32, 4, repulsion=0.1)
    >>> model(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 4])
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        *,
        alpha: float = 9.0,
        repulsion: float = 0.5,
        **options: Any,
    ) -> None:
        super().__init__(in_channels, hidden_channels, out_channels, **options)
        gf.FusedGCNPlus(1, alpha=alpha, repulsion=repulsion)  # refuses bad values before any data
        self.alpha = alpha
        self.repulsion = repulsion

    def _aggregate(self, h: Tensor, graph: object, layer: int) -> Tensor:
        # With H = 0 a GCN+ step is the kernel times (alpha + beta) / (1 + alpha + beta).
        step = gf.gcn_plus_step(
            h, torch.zeros_like(h), graph, alpha=self.alpha, repulsion=self.repulsion
        )
        size: int | Tensor = max(h.shape[-2], 1)
        if (batch := intake.batch_of(graph)) is not None:
            ids, ones = batch.ids, torch.ones_like(batch.ids)
            size = ids.new_zeros(batch.size or len(ids)).index_add_(0, ids, ones)[ids, None].to(h)
        return step * (1 + 1 / (self.alpha + self.repulsion / size))


@public("graphfuse.models")
class GraphSAGE(_Stack):
    """Layers of ``mean(neighbours) W + X W_root + b``. The arguments are `GCN`'s.

    >>> model = models.GraphSAGE(16, 32, 4)
    >>> model(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 4])
    """

    _branches = 2

    def build_graph(self, edge_index: Tensor, num_nodes: int) -> gf.Graph:
        return gf.Graph(edge_index, num_nodes=num_nodes, normalization="rw", self_loops=False)

    def _aggregate(self, h: Tensor, graph: object, layer: int) -> Tensor:
        intake.options_of(graph).check_layer(self, "rw", False)
        neighbours, root = h.chunk(2, dim=-1)
        return gf.propagate(neighbours, graph, normalization="rw", self_loops=False) + root


@public("graphfuse.models")
class GATv2(_Stack):
    """Layers of GATv2's attention, in which every node has one self loop.

    The hidden layers split their width among ``heads``, and the last has one head.
    ``attention_dropout`` drops attention weights in training. The other arguments are `GCN`'s.

    >>> model = models.GATv2(16, 32, 4, heads=2)
    >>> model(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 4])
    """

    _branches = 2

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        *,
        heads: int = 1,
        attention_dropout: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(in_channels, hidden_channels, out_channels, **options)
        if checks.count("heads", heads) < 1 or hidden_channels % heads:
            raise ValueError(
                f"heads must be at least 1 and divide the hidden width, {hidden_channels}; "
                f"got {heads}"
            )
        if not 0 <= attention_dropout < 1:
            raise ValueError(f"attention_dropout must be in [0, 1), got {attention_dropout}")
        self.attentions = nn.ModuleList(
            Attention(len(bias), 1 if bias is self.biases[-1] else heads, attention_dropout)
            for bias in self.biases
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for position, layer in enumerate(self.attentions):
            if not isinstance(layer, Attention):
                self.attentions[position] = Attention.of(layer)

    def _aggregate(self, h: Tensor, graph: object, layer: int) -> Tensor:
        source, target = (half.contiguous() for half in h.chunk(2, dim=-1))
        return self.attentions[layer]((source, target), graph)
