"""What every model shares: weights, dropout, and the forms its inputs may take."""

from itertools import pairwise

import torch
from torch import Tensor, nn

import graphfuse as gf

from .._core.public import public
from .._graph import intake
from .._graph.formats import Batch
from .._ops.dropout.spec import Epilogue
from .._ops.propagate.pyg_guard import WithoutMessages
from ._features import Features, SparseFeatures, dropout
from ._norms import normalize


@public("graphfuse.models")
class NodeClassifier(WithoutMessages):
    """The base of every model. Layer i has ``weights[i]``, [in, branches * out], and ``biases[i]``.

    >>> [list(weight.shape) for weight in models.GCN(16, 32, 4).weights]
    [[16, 32], [32, 4]]
    """

    _branches = 1  # linear maps per layer; they sit side by side so that x is read once

    def __init__(self, widths: list[int], dropout: float) -> None:
        super().__init__()
        if min(widths) < 1:
            raise ValueError(f"every layer needs at least one channel, got widths {widths}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be in [0, 1), got {dropout}")
        self.dropout = dropout
        self.weights = nn.ParameterList(
            torch.cat([_glorot(rows, columns) for _ in range(self._branches)], dim=1)
            for rows, columns in pairwise(widths)
        )
        self.biases = nn.ParameterList(torch.zeros(width) for width in widths[1:])

    def build_graph(self, edge_index: Tensor, num_nodes: int) -> gf.Graph:
        """The graph in the form this model propagates over, to pass to every later call."""
        return gf.Graph(edge_index, num_nodes=num_nodes)

    def forward(self, x: Features, graph: Tensor | gf.Graph) -> Tensor:
        """Logits, ``[N, out_channels]``."""
        if isinstance(x, Tensor) and x.layout != torch.strided:
            x = SparseFeatures(x)
        return self._logits(self._drop(x), graph, intake.batch_of(graph))

    def _logits(self, x: Features, graph: object, batch: Batch | None) -> Tensor:
        raise NotImplementedError

    def _drop(self, x: Features) -> Features:
        return dropout(x, self.dropout) if self.training else x

    def _activate(
        self, h: Tensor, norm: nn.Module | None = None, batch: Batch | None = None
    ) -> Tensor:
        """dropout(relu(norm(h))). The norm stays a bare one, which is what hooks on it observe."""
        p = self.dropout if self.training else 0.0
        if isinstance(norm, gf.FusedResNorm) and norm._can_take_epilogue():
            return norm._normalize(h, Epilogue.draw(h, "relu", p), *(batch or ()))
        return gf.dropout(h if norm is None else normalize(norm, h, batch), p, activation="relu")


def _glorot(rows: int, columns: int) -> Tensor:
    return nn.init.xavier_uniform_(torch.empty(rows, columns))
