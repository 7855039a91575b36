"""Models with two linear layers and K parameter-free propagation steps."""

from torch import Tensor

import graphfuse as gf

from .._core import checks
from .._core.public import public
from .._graph.formats import Batch
from ._base import NodeClassifier
from ._features import Features, project
from ._norms import make_norm, normalize


@public("graphfuse.models")
class GCNPlus(NodeClassifier):
    """The GCN+ paper's Eq. 12: ``norm(GCN+(relu(X W1 + b1)) W2 + b2)``.

    W2 commutes with the iteration, so the K steps run at the class width where that is narrower.

    Args:
        K, alpha, normalization: as in `graphfuse.FusedGCNPlus`.
        repulsion: the paper's beta times the number of nodes.
        norm: one of `NORMS`, applied to the logits.
        every_step: instead apply ResNorm after each step, at the hidden width.
        in_channels, hidden_channels, out_channels, dropout, e, gamma: as in `GCN`.

    >>> model = models.GCNPlus(16, 32, 4, K=10, norm="resnorm")
    >>> model(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 4])
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        *,
        K: int = 16,
        alpha: float = 9.0,
        repulsion: float = 0.0,
        normalization: str = "sym",
        dropout: float = 0.5,
        norm: str = "none",
        e: float = 0.1,
        gamma: float = 0.5,
        every_step: bool = False,
    ) -> None:
        super().__init__([in_channels, hidden_channels, out_channels], dropout)
        if every_step and norm != "resnorm":
            raise ValueError(f"every_step needs norm='resnorm', got {norm!r}")
        self.normalization = normalization
        self._propagate_hidden = every_step or hidden_channels < out_channels
        self.propagation = gf.FusedGCNPlus(
            K,
            alpha=alpha,
            repulsion=repulsion,
            norm=gf.FusedResNorm(e=e, gamma=gamma) if every_step else None,
            every_step=every_step,
            normalization=normalization,
        )
        self.norm = make_norm("none" if every_step else norm, out_channels, e, gamma)

    def build_graph(self, edge_index: Tensor, num_nodes: int) -> gf.Graph:
        return gf.Graph(edge_index, num_nodes=num_nodes, normalization=self.normalization)

    def _logits(self, x: Features, graph: object, batch: Batch | None) -> Tensor:
        h = self._activate(project(x, self.weights[0]) + self.biases[0])
        if self._propagate_hidden:
            z = project(self.propagation(h, graph), self.weights[1])
        else:
            z = self.propagation(project(h, self.weights[1]), graph)
        # Unlike W2, the bias does not commute: rows of the "sym" operator do not sum to one.
        return normalize(self.norm, z + self.biases[1], batch)


@public("graphfuse.models")
class APPNP(NodeClassifier):
    """``norm(PageRank(MLP(X)))``, as in the ResNorm paper's Table III; ResNorm is fused.

    Give the ``teleport`` probability, by default 0.1, or else GCN+'s smoothing weight ``alpha``, of
    1 or more: teleport = 1 / (1 + alpha). The other arguments are `GCNPlus`'s.

    >>> model = models.APPNP(16, 32, 4, K=10)
    >>> model(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 4])
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        *,
        K: int = 16,
        alpha: float | None = None,
        teleport: float | None = None,
        dropout: float = 0.5,
        norm: str = "none",
        e: float = 0.1,
        gamma: float = 0.5,
    ) -> None:
        super().__init__([in_channels, hidden_channels, out_channels], dropout)
        last = make_norm(norm, out_channels, e, gamma)
        fused = last if isinstance(last, gf.FusedResNorm) else None
        self.propagation = gf.FusedGCNPlus(K, alpha=_smoothing(alpha, teleport), norm=fused)
        self.norm = last if fused is None else make_norm("none", out_channels, e, gamma)

    def _logits(self, x: Features, graph: object, batch: Batch | None) -> Tensor:
        h = self._activate(project(x, self.weights[0]) + self.biases[0])
        z = self.propagation(project(h, self.weights[1]) + self.biases[1], graph)
        return normalize(self.norm, z, batch)


def _smoothing(alpha: float | None, teleport: float | None) -> float:
    if teleport is None:
        if 0 < (alpha := 9.0 if alpha is None else checks.number("alpha", alpha)) < 1:
            raise ValueError(
                f"alpha={alpha:g} is a smoothing weight here, which would teleport with "
                f"probability {1 / (1 + alpha):.2f}; for APPNP's own alpha pass teleport={alpha:g}"
            )
        return alpha
    if alpha is not None:
        raise ValueError("teleport and alpha set the same thing; pass only one of them")
    if not 0 < checks.number("teleport", teleport) < 1:
        raise ValueError(f"teleport must lie between 0 and 1, got {teleport}")
    return (1 - teleport) / teleport
