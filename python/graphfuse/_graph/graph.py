"""The public Graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _backends, _checks, _fork, _fx, _torch
from .._public import check_format, public
from . import formats, learnt, snapshots
from .normalization import UNSTATED_LOOPS, UNSTATED_SYM, Rule, normalize, read_options
from .structure import Adjacency, Size, Structure

_FORMAT_VERSION = 2  # in which num_nodes may be a pair


@public()
class Graph:
    """A validated snapshot of a graph, laid out once and cheap to reuse.

    Args:
        adjacency: an `edge_index` ([2, E], row 0 the source; torch or NumPy), a (source, target)
            pair, PyG's `EdgeIndex` or `Data`, a DGL graph or block, or a sparse matrix M (torch,
            torch_sparse or SciPy), which means `M @ x`.
        edge_weight: [E]. Duplicate edges add up. Gradients reach it.
        num_nodes: N, if the format does not state it and the last nodes may be isolated; or
            (S, T) for S sources and T targets. The propagations need S = T.
        normalization: "sym" for deg^-1/2 A deg^-1/2, "rw" for deg^-1 A, None for A itself.
        self_loops: give each node that has no loop one of weight 1.

    >>> graph = gf.Graph(torch.tensor([[0, 1], [1, 2]]), num_nodes=4)
    >>> graph.num_nodes, graph.num_edges
    (4, 2)
    """

    # If a SciPy matrix lost zeros or duplicates: all of its entries, to which new weights refer.
    _as_stored: Graph | None = None

    @_fork.on_one_thread_if_forked
    def __init__(
        self,
        adjacency: Any,
        edge_weight: Tensor | None = None,
        *,
        num_nodes: int | tuple[int, int] | None = None,
        normalization: str | None = UNSTATED_SYM,
        self_loops: bool = UNSTATED_LOOPS,
    ) -> None:
        normalization, self_loops, self._named_options = read_options(normalization, self_loops)
        self._rule = Rule.of(normalization, self_loops)
        self._adjacency: Adjacency | None = None  # keeps the layouts alive
        self._is_batch = formats.is_batch(adjacency)
        given = None if num_nodes is None else _checked_size(num_nodes)
        edges, weight, stated = formats.read(adjacency, edge_weight, given)
        if given is not None and stated is not None and given != stated:
            found = stated[0] if stated[0] == stated[1] else stated
            raise ValueError(f"num_nodes is {num_nodes}, but the adjacency has {found} nodes")
        size = given or stated
        if size is None and not torch.compiler.is_compiling() and _torch.values_are_hidden():
            size, _ = formats.check_ids(edges, None)
        if size is not None and _torch.values_are_hidden():  # the op that gets them checks them
            self._edges, self._size = edges.clone(), size
            self._weight = None if weight is None else weight.clone()
        else:
            self._take_snapshot(edges, weight, size)
        if formats.is_scipy(adjacency) and adjacency.nnz != edges.shape[1]:
            self._as_stored = Graph(formats.scipy_as_stored(adjacency).edges, **self._options())

    @_torch.untraced
    def _take_snapshot(self, edges: Tensor, weight: Tensor | None, size: Size | None) -> None:
        structure = snapshots.take_structure(edges, size and (int(size[0]), int(size[1])))
        self._edges, self._size = structure.edges, structure.size
        self._set_weight(structure, formats.unless_ones(weight), wait=True)

    @_fork.on_one_thread_if_forked
    def _set_weight(self, structure: Structure, weight: Tensor | None, *, wait: bool) -> None:
        self._adjacency, self._weight = snapshots.take_weight(structure, weight, wait=wait)
        if weight is not None and weight.requires_grad:
            parameter = learnt.note(weight)
            self._adjacency.watch = None if parameter is None else learnt.Watch(parameter)
        # Now, to refuse bad weights and to spare a device the work later. A CPU may never need it.
        if self.num_sources == self.num_targets and (weight is not None or not self._edges.is_cpu):
            backend = _backends.builder_for(self.device)
            normalize(backend, self._adjacency, self._rule, torch.float32, wait=wait)

    @property
    def num_nodes(self) -> int | tuple[int, int]:
        """N; or (S, T), if the graph is rectangular."""
        return self._size[0] if self._size[0] == self._size[1] else self._size

    @property
    def num_sources(self) -> int:
        return self._size[0]

    @property
    def num_targets(self) -> int:
        return self._size[1]

    @property
    def num_edges(self) -> int:
        """The edges as given, before loops are added."""
        return (self if self._as_stored is None else self._as_stored)._edges.shape[1]

    @property
    def device(self) -> torch.device:
        return self._edges.device

    @property
    def normalization(self) -> str | None:
        return self._rule.normalization

    @property
    def self_loops(self) -> bool:
        return self._rule.loops != "none"

    @_fx.leaf
    def with_weights(self, edge_weight: Tensor) -> Graph:
        """The same structure and layout with other weights [E], in the original edge order."""
        if self._as_stored is not None:
            return self._as_stored.with_weights(edge_weight)
        formats.check_weight_form(edge_weight, self._edges)
        graph = Graph.__new__(Graph)
        graph._rule, graph._edges, graph._size = self._rule, self._edges, self._size
        graph._named_options, graph._is_batch = self._named_options, self._is_batch
        if _torch.values_are_hidden() or self._adjacency is None:
            graph._adjacency, graph._weight = self._adjacency, edge_weight.clone()
        else:
            graph._set_weight(self._adjacency.structure, edge_weight, wait=False)
        return graph

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Graph:
        """This graph on `device`: itself, if it is there already. Laying it out always blocks."""
        edges = self._edges.to(torch.device(device))
        weight = None if self._weight is None else self._weight.to(edges.device)
        if edges is self._edges:
            return self
        graph = Graph(edges, weight, **self._options())
        graph._is_batch = self._is_batch
        graph._as_stored = self._as_stored and self._as_stored.to(edges.device)
        return graph

    def _options(self) -> dict[str, Any]:
        """For a copy, in which a default that was not asked for by name stays so."""
        options: dict[str, Any] = {"num_nodes": self.num_nodes}
        for name, default in (("normalization", "sym"), ("self_loops", True)):
            if getattr(self, name) != default or name in self._named_options:
                options[name] = getattr(self, name)
        return options

    def __getstate__(self) -> dict[str, Any]:
        # Copies, since torch.multiprocessing would move the snapshots into shared memory.
        return {
            "version": 1 if self.num_sources == self.num_targets else _FORMAT_VERSION,
            "edge_index": self._edges.clone(),
            "edge_weight": None if self._weight is None else self._weight.detach().clone(),
            **{name: getattr(self, name) for name in ("num_nodes", "normalization", "self_loops")},
            **({} if self._as_stored is None else {"as_stored": self._as_stored._edges.clone()}),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("Graph", state["version"], _FORMAT_VERSION)
        options = {name: state[name] for name in ("num_nodes", "normalization", "self_loops")}
        Graph.__init__(self, state["edge_index"], state["edge_weight"], **options)
        self._named_options = ""  # a pickle holds every option, named or not
        if "as_stored" in state:
            self._as_stored = Graph(state["as_stored"], **self._options())

    def __repr__(self) -> str:
        return (
            f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, "
            f"weighted={self._weight is not None}, normalization={self.normalization!r}, "
            f"self_loops={self.self_loops}, device='{self.device}')"
        )


def _checked_size(num_nodes: Any) -> Size:
    is_pair = isinstance(num_nodes, (tuple, list)) and len(num_nodes) == 2
    sources, targets = num_nodes if is_pair else (num_nodes, num_nodes)
    return _checks.count("num_nodes", sources), _checks.count("num_nodes", targets)


torch.serialization.add_safe_globals([Graph])
