"""The public ShardedGraph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .._core import backends, checks, compat
from .._core.public import public
from .._core.ranks import Ranks
from .._core.tensors import compute_dtype
from .._graph import formats
from .._graph.options import Normalization, Options, SelfLoops
from .._graph.structure import Edges
from .._ops.across_ranks import Iteration, NormGroup, OwnPart, Sharded, with_phantom
from .._ops.norm.spec import NormOptions
from .._ops.propagate.op import iteration
from .._ops.propagate.spec import Schedule
from .._ops.spmm import op as spmm_op
from . import _partition
from ._propagate import sharded_recurrence
from ._shard import Shard
from ._spmm import ShardAggregation


@public("graphfuse.distributed")
class ShardedGraph(Sharded):
    """A graph spread over ranks, to pass in place of a Graph with this rank's rows as features.

    Every rank of the group builds it, and later calls it, at the same point. Each owns a range of
    nodes and keeps the edges that end there. Bad input on one rank raises on all.

    Args:
        adjacency: any part of the edges, in global node ids and in a format that Graph accepts.
            The graph is the sum of all ranks' parts, so give each edge to one rank only.
        edge_weight: for this rank's part. It gets no gradient.
        num_nodes: N of the whole graph, if the last nodes may be isolated.
        boundaries: rank r owns the nodes from `boundaries[r]` up to `boundaries[r + 1]`. By
            default the ranks get equal shares of the edges.
        normalization, self_loops: as in Graph.
        process_group: by default, all processes.

    On each rank of a `torchrun` job:

        graph = ShardedGraph(edge_index[:, rank::world_size], num_nodes=len(x))
        z = graphfuse.gcn_plus(x[graph.own_nodes], graph, K=10)
    """

    @torch.compiler.disable
    def __init__(
        self,
        adjacency: object,
        edge_weight: Tensor | None = None,
        *,
        num_nodes: int | None = None,
        boundaries: Sequence[int] | Tensor | None = None,
        normalization: Normalization = ...,
        self_loops: SelfLoops = ...,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        ranks = Ranks.of(process_group)
        with ranks.together() as settings:
            self._options = Options(normalization, self_loops)
            rule = self._options.rule()
            if formats.batch_of(adjacency) is not None:
                raise ValueError(
                    "a ShardedGraph is one graph, but this is a batch of several; give each rank "
                    "a batch of its own, or pass the edge_index to treat them as one"
                )
            index, weight, stated, *_ = formats.read_weighted(adjacency, edge_weight)
            cuts = None
            if boundaries is not None:
                cuts = _partition.checked_boundaries(boundaries, ranks.size)
            num_nodes = _stated_num_nodes(num_nodes, stated and formats.side(stated), cuts)
            size = None if num_nodes is None else (num_nodes, num_nodes)
            (nodes_seen, _), _ = formats.check_ids(index, size, is_part=True)
            index, weight, order = _partition.sorted_by_target(index, _checked_weight(weight))
            settings.update(num_nodes=num_nodes, boundaries=cuts, normalization=rule.normalization)
            settings.update(
                {"self_loops": rule.loops != "none", "the device type": index.device.type}
            )

        dtype = None if weight is None else weight.dtype
        own = (nodes_seen, index.shape[1], dtype, _partition.fingerprint(index, weight))
        sizes, counts, dtypes, fingerprints = zip(*ranks.gather_objects(own), strict=True)
        _partition.check_distinct(counts, fingerprints)
        self._is_weighted = any(dtype is not None for dtype in dtypes)
        self._num_edges: int = sum(counts)
        if num_nodes is None:
            formats.inferred_size(max(sizes), self._num_edges)  # refuses a stray id on every rank
        weight = _in_common_dtype(weight, counts, dtypes, index.device)
        self._boundaries = cuts or _partition.balanced_boundaries(
            ranks, index[1], max(sizes), self._num_edges
        )
        index, self._edge_route = _partition.send_to_owners(ranks, index, order, self._boundaries)
        weight = None if weight is None else self._edge_route.send(weight)
        with torch.inference_mode(False):  # the graph may be used for training later
            self._shard = Shard(ranks, index, weight, self._boundaries, rule)
        self._group = NormGroup(ranks.group)

    @property
    def num_nodes(self) -> int:
        """Of the whole graph."""
        return self._boundaries[-1]

    @property
    def num_edges(self) -> int:
        """Of the whole graph as given, before loops are added."""
        return self._num_edges

    @property
    def boundaries(self) -> tuple[int, ...]:
        return self._boundaries

    @property
    def own_nodes(self) -> slice:
        """The nodes whose rows this rank passes and gets back."""
        rank = self._shard.ranks.rank
        return slice(self._boundaries[rank], self._boundaries[rank + 1])

    @property
    def num_own_edges(self) -> int:
        """The edges that this rank holds."""
        return self._shard.num_edges

    @property
    def num_halo_nodes(self) -> int:
        """Other ranks' nodes with an edge to this rank's: the rows it receives at each step."""
        return self._shard.num_halo

    @property
    def device(self) -> torch.device:
        return self._shard.device

    @property
    def normalization(self) -> str | None:
        return self._shard.rule.normalization

    @property
    def self_loops(self) -> bool:
        return self._shard.rule.loops != "none"

    def _check_options(
        self, edge_weight: Tensor | None, normalization: Normalization = ..., loops: SelfLoops = ...
    ) -> None:
        if edge_weight is not None:
            raise ValueError("edge_weight was given beside a ShardedGraph; build the graph with it")
        for name, asked in (("normalization", normalization), ("self_loops", loops)):
            if asked is not ... and asked != getattr(self, name):
                raise ValueError(
                    f"got {name}={asked!r}, but a ShardedGraph keeps its own, "
                    f"{getattr(self, name)!r}; build the graph with {name}={asked!r}"
                )

    @torch.compiler.disable
    def _iteration(
        self,
        z: Tensor,
        h: Tensor | None,
        schedule: Schedule,
        batch: Tensor | None,
        every_step: NormOptions | None,
    ) -> Iteration:
        """`iteration` on this rank's rows."""
        shard, dtype = self._shard, compute_dtype(z.dtype)
        # Ranks that disagree would wait for each other, or read one another's rows as garbage.
        with shard.ranks.together(self.device) as settings:
            self._check_call(z, schedule, batch)
            recurrence = sharded_recurrence(shard, schedule, every_step, self.num_nodes, dtype)
            inner = Edges(shard.inner.structure.edges, rule=shard.rule)
            backend = backends.name_for(z.device)
            iterate = iteration(backend, z, inner, schedule, None, 1, every_step, bound=recurrence)
            settings.update(_facts(z, z.requires_grad or (h is not None and h.requires_grad)))
            settings.update({"K": recurrence.steps, **schedule._asdict()}, every_step=every_step)

        @torch.compiler.disable
        def run(z: Tensor, h: Tensor | None, eps: float | None) -> tuple[Tensor, None]:
            inputs = with_phantom(z), None if h is None else with_phantom(h)
            return iterate(*inputs, None)[0][: len(z)], None

        return run

    @torch.compiler.disable
    def _spmm(
        self, x: Tensor, reduce: str, edge_weight: Tensor | None, num_targets: int | None
    ) -> Tensor:
        """`spmm` on this rank's rows, [n, D]."""
        shard = self._shard
        with shard.ranks.together(self.device) as settings:
            self._check_features(x)
            if reduce not in ("sum", "mean"):
                raise ValueError(f"a ShardedGraph takes reduce='sum' or 'mean', got {reduce!r}")
            is_rw = reduce == "mean" and not self._is_weighted
            self._options.check_unused("spmm", "rw" if is_rw else None)
            self._check_options(edge_weight)
            if num_targets not in (None, len(x)):
                raise ValueError(f"num_targets is {num_targets}, but this rank owns {len(x)} nodes")
            backend = backends.name_for(self.device)
            binding = ShardAggregation(backend, shard, reduce, x.dtype)
            settings.update(_facts(x, x.requires_grad), reduce=reduce)
        edges = shard.inner.structure.edges
        args = spmm_op.Arguments(with_phantom(x), None, False, None, edges, reduce, backend)
        return spmm_op.spmm(args, None, binding)[0][: len(x)]

    @contextlib.contextmanager
    def _own_part(
        self, user: str, checked: Callable[[], list[list[Tensor]]], num_targets: int | None = None
    ) -> Iterator[OwnPart]:
        """For an op that runs on this rank's edges, once the rows that those need have arrived.

        `checked()` gives this rank's tensors for the sources, for the targets and for the edges.
        """
        shard, route = self._shard, self._edge_route
        with shard.ranks.together(self.device) as settings:
            sources, targets, edge_rows = sides = checked()
            self._options.check_unused(user)
            if self._is_weighted:
                raise ValueError(
                    f"{user} uses only which edges there are, but the graph has weights"
                )
            if num_targets not in (None, shard.num_rows):
                raise ValueError(
                    f"num_targets is {num_targets}, but this rank owns {shard.num_rows}"
                )
            for x in (*sources, *targets):
                self._check_features(x, node_dim=0)
            for x in edge_rows:
                checks.same_device("the graph", route.rows, "the edge features", x)
                if len(x) != route.num_rows:
                    raise ValueError(
                        f"the edge features have {len(x)} rows, but this rank gave the "
                        f"ShardedGraph {route.num_rows} edges; pass a row for each, in their order"
                    )
            settings["each input's row shape, dtype and need of a gradient"] = [
                [(x.shape[1:], x.dtype, compat.tracks_gradients(x)) for x in side] for side in sides
            ]
        sources = [torch.cat([x, shard.halo.carry(x)]) for x in sources]
        rows = [sources, targets, [route.carry(x) for x in edge_rows]]
        with shard.ranks.together(self.device):
            yield OwnPart(shard.with_halo(), rows, shard.ranks.rank)

    def _as_given(self, by_edge: Tensor) -> Tensor:
        """From a row for each edge of `_own_part`, one for each edge that this rank gave."""
        return self._edge_route.carry(by_edge, backwards=True)

    def _check_features(self, z: Tensor, node_dim: int = -2) -> None:
        if (rows := z.shape[node_dim]) != self._shard.num_rows:
            raise ValueError(
                f"the features have {rows} rows, but this rank owns {self._shard.num_rows} "
                "nodes of the ShardedGraph; pass the rows in graph.own_nodes"
            )
        checks.same_device("the graph", self._shard.halo.rows, "the feature tensor", z)

    def _check_call(self, z: Tensor, schedule: Schedule, batch: Tensor | None) -> None:
        self._check_features(z)
        schedule.check_normalization(self.normalization)
        if batch is not None:
            raise ValueError("batch is not supported with a ShardedGraph, which is one graph")
        if schedule.dropout:
            raise ValueError("dropout of edges is not supported with a ShardedGraph; use dropout=0")

    def __deepcopy__(self, memo: object) -> ShardedGraph:
        return self  # a ShardedGraph never changes

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a ShardedGraph cannot be pickled, as its process group exists only in this run; "
            "save the edges and graph.boundaries, and build it again"
        )

    def __repr__(self) -> str:
        ranks, own = self._shard.ranks, self.own_nodes
        return (
            f"ShardedGraph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, "
            f"rank={ranks.rank}/{ranks.size}, own_nodes={own.start}:{own.stop}, "
            f"num_own_edges={self.num_own_edges}, num_halo_nodes={self.num_halo_nodes}, "
            f"normalization={self.normalization!r}, self_loops={self.self_loops}, "
            f"device='{self.device}')"
        )


def _facts(z: Tensor, needs_gradient: bool) -> dict[str, object]:
    """What all ranks' features must have in common."""
    return {
        "the features' shape, rows aside,": [*z.shape[:-2], z.shape[-1]],
        "the features' dtype": z.dtype,
        "whether the features need a gradient": needs_gradient and torch.is_grad_enabled(),
    }


def _stated_num_nodes(
    given: int | None, in_format: int | None, boundaries: Sequence[int] | None
) -> int | None:
    claims = {
        "num_nodes": None if given is None else checks.count("num_nodes", given),
        "the adjacency": in_format,
        "the last of boundaries": None if boundaries is None else boundaries[-1],
    }
    stated = {source: value for source, value in claims.items() if value is not None}
    if len(set(stated.values())) > 1:
        found = ", ".join(f"{source} says {value}" for source, value in stated.items())
        raise ValueError(f"the number of nodes is unclear: {found}")
    return next(iter(stated.values()), None)


def _checked_weight(weight: Tensor | None) -> Tensor | None:
    if weight is None:
        return None
    if weight.requires_grad:
        raise ValueError(
            "a ShardedGraph gives edge_weight no gradient, but it needs one; "
            "pass edge_weight.detach()"
        )
    return weight


def _in_common_dtype(
    weight: Tensor | None,
    edge_counts: Sequence[int],
    dtypes: Sequence[torch.dtype | None],
    device: torch.device,
) -> Tensor | None:
    """This rank's weights in the widest dtype of any rank. A rank without edges has no say."""
    used = {rank: dtype for rank, dtype in enumerate(dtypes) if edge_counts[rank]}
    widths = {compute_dtype(dtype) for dtype in used.values() if dtype is not None}
    if not widths:
        return None
    if lacking := [rank for rank, dtype in used.items() if dtype is None]:
        raise ValueError(
            f"edge_weight must be given on every rank or on none, but the ranks {lacking} lack it"
        )
    dtype = functools.reduce(torch.promote_types, widths)
    return torch.empty(0, dtype=dtype, device=device) if weight is None else weight.to(dtype)
