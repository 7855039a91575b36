"""`FusedGCNPlus`."""

from torch import Tensor

from ..._core import checks
from ..._core.public import FusedModule, leaf, public
from ..._core.tensors import compute_dtype
from ..._graph import intake
from ..._graph.graph import Graph
from ..._graph.options import Rule
from ..._graph.structure import Edges
from ..across_ranks import Sharded
from ..norm.api import FusedResNorm
from .api import apply, check_epilogue, check_every_step, graph_for, groups_for, step_by_step
from .pyg_guard import WithoutMessages
from .spec import Schedule


@public()
class FusedGCNPlus(WithoutMessages, FusedModule):
    """`graphfuse.gcn_plus` as a module, or with `norm`, `graphfuse.gcn_plus_resnorm`.

    Args:
        K: the number of steps.
        alpha: the smoothing weight. APPNP's teleport probability is 1 / (1 + alpha).
        norm: a FusedResNorm, applied after the last step, or with `every_step` after each one.
        normalization, self_loops: as in Graph. A Graph that names others is refused.
        dropout: in training, the chance that an entry of P is dropped, drawn anew at each step.
        node_dim: the axis of the nodes, for `norm` too.

    >>> layer = gf.FusedGCNPlus(K=10, norm=gf.FusedResNorm())
    >>> layer(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 16])
    """

    node_dim = -2  # for pickles that predate it

    def __init__(
        self,
        K: int,
        *,
        alpha: float = 9.0,
        beta: float = 0.0,
        repulsion: float | None = None,
        norm: FusedResNorm | None = None,
        every_step: bool = False,
        normalization: str | None = "sym",
        self_loops: bool = True,
        dropout: float = 0.0,
        node_dim: int = -2,
    ) -> None:
        super().__init__()
        schedule = Schedule.gcn_plus(K, alpha, beta, repulsion, dropout)
        schedule.check_normalization(Rule.of(normalization, self_loops).normalization)
        if norm is not None and not isinstance(norm, FusedResNorm):
            raise TypeError(
                f"norm must be a FusedResNorm or None, got {type(norm).__name__}; "
                "apply other norms after this module"
            )
        if every_step and norm is None:
            raise ValueError("every_step=True needs a norm; pass norm=FusedResNorm()")
        if every_step and norm is not None and norm.track_running_stats:
            raise ValueError(
                "track_running_stats=True keeps one set of statistics, but every_step=True needs "
                "one per step; drop one of the two"
            )
        if norm is not None:
            check_epilogue(every_step, norm.activation, norm.dropout)
        self.K, self.alpha, self.beta, self.repulsion = K, alpha, beta, repulsion
        self.norm, self.every_step, self.dropout = norm, every_step, dropout
        self.normalization, self.self_loops = normalization, self_loops
        self.node_dim = checks.axis(node_dim)

    def reset_parameters(self) -> None:
        if self.norm is not None:
            self.norm.reset_parameters()

    @leaf
    def forward(
        self,
        x: Tensor,
        edge_index: object,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """`edge_index` is a Graph, a ShardedGraph, or anything that Graph accepts."""
        rows = checks.as_rows("x", x, self.node_dim)
        dropout = self.dropout if self.training else 0.0
        schedule = Schedule.gcn_plus(self.K, self.alpha, self.beta, self.repulsion, dropout)
        norm, own = self.norm, (self.normalization, bool(self.self_loops))
        is_per_graph = schedule.repels() or (norm is not None and norm._accepts_batch())
        graphs = groups_for(rows, edge_index, batch, batch_size, is_per_graph)
        if edge_weight is not None and isinstance(edge_index, Graph):
            raise ValueError("edge_weight was given beside a Graph; use graph.with_weights(w)")
        intake.options_of(edge_index).check_layer(self, *own)
        graph = graph_for(rows, edge_index, edge_weight, *own)
        call = (rows, graph, schedule, *graphs)
        if norm is None:
            return checks.shaped_like(x, apply(*call)[0])
        if norm.node_dim not in (None, -2, rows.dim() - 2, rows.dim() - 2 - x.dim()):
            raise ValueError(
                f"norm has node_dim={norm.node_dim}, but this layer has node_dim={self.node_dim}, "
                f"another axis of shape {list(x.shape)}; pass node_dim to FusedGCNPlus"
            )
        check_epilogue(self.every_step, norm.activation, norm.dropout)
        options, group = norm._options_for(rows, graphs[0]), norm._group
        if group is not None:
            group.check_graph(graph, self.every_step)
        if norm._must_be_called():
            return checks.shaped_like(x, self._calling_norm(norm, x, *call))
        out, summary = apply(
            *call,
            norm=options,
            every_step=self.every_step,
            fixed=norm._fixed(),
            group=group,
            epilogue=norm._epilogue(x),
        )
        norm._track(summary)
        return checks.shaped_like(x, out)

    def _calling_norm(
        self,
        norm: FusedResNorm,
        x: Tensor,
        rows: Tensor,
        graph: Edges | Sharded,
        schedule: Schedule,
        batch: Tensor | None,
        batch_size: int,
    ) -> Tensor:
        """`forward` with `norm` called as a module, for hooks and subclasses to take effect."""
        graphs = () if batch is None else (batch, batch_size)

        def normalize(z: Tensor) -> Tensor:
            return norm(z if norm.node_dim == -2 else z.view(x.shape), *graphs).reshape(z.shape)

        wide = rows.to(compute_dtype(x.dtype))
        with norm._inside(-2, graph._group if isinstance(graph, Sharded) else None):
            if not self.every_step:
                return normalize(apply(wide, graph, schedule, batch, batch_size)[0]).to(x.dtype)
            check_every_step(rows)
            return step_by_step(wide, graph, schedule, batch, batch_size, normalize).to(x.dtype)

    def extra_repr(self) -> str:
        push = f"beta={self.beta}" if self.repulsion is None else f"repulsion={self.repulsion}"
        return (
            f"K={self.K}, alpha={self.alpha} (teleport {1 / (1 + self.alpha):.4g}), {push}, "
            f"every_step={self.every_step}, normalization={self.normalization!r}, "
            f"self_loops={self.self_loops}, dropout={self.dropout}"
            + ("" if self.node_dim == -2 else f", node_dim={self.node_dim}")
        )
