"""The public Graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _backends, _checks
from .._primitives import Adjacency, Structure
from .._untraced import untraced
from . import formats, snapshots
from .normalization import Rule, normalize

_FORMAT_VERSION = 1


class Graph:
    """A validated snapshot of a graph, laid out once and cheap to reuse.

    Args:
        adjacency: an `edge_index` ([2, E], row 0 the source), PyG's `EdgeIndex` or `Data`, a DGL
            graph, or a sparse matrix M (torch, torch_sparse or SciPy), which means `M @ x`.
        edge_weight: [E]. Duplicate edges add up. Gradients reach it.
        num_nodes: N, if the format does not state it and the last nodes may be isolated.
        normalization: "sym" for deg^-1/2 A deg^-1/2, "rw" for deg^-1 A, None for A itself.
        self_loops: give each node that has no loop one of weight 1.
    """

    __module__ = "graphfuse"  # pickles name the public path

    def __init__(
        self,
        adjacency: Any,
        edge_weight: Tensor | None = None,
        *,
        num_nodes: int | None = None,
        normalization: str | None = "sym",
        self_loops: bool = True,
    ) -> None:
        self._rule = Rule(_checks.normalization(normalization), "missing" if self_loops else "none")
        self._adjacency: Adjacency | None = None  # keeps the layouts alive
        num_nodes = None if num_nodes is None else _checks.count("num_nodes", num_nodes)
        index, weight, stated = formats.read(adjacency, edge_weight, num_nodes)
        if num_nodes is None:
            num_nodes = stated
        elif stated is not None and num_nodes != stated:
            raise ValueError(f"num_nodes is {num_nodes}, but the adjacency has {stated} nodes")
        if snapshots.must_wait() and num_nodes is None and not torch.compiler.is_compiling():
            num_nodes = formats.checked_num_nodes(index, None)
        if snapshots.must_wait() and num_nodes is not None:
            # Values cannot be read while tracing, so the op that gets them checks them.
            self._edges, self._num_nodes = index.clone(), num_nodes
            self._weight = None if weight is None else weight.clone()
        else:
            self._take_snapshot(index, weight, num_nodes)

    @untraced
    def _take_snapshot(self, index: Tensor, weight: Tensor | None, num_nodes: int | None) -> None:
        if weight is not None and not weight.requires_grad and bool((weight == 1).all()):
            weight = None  # the kernels are faster without
        structure = snapshots.take_structure(index, None if num_nodes is None else int(num_nodes))
        self._edges, self._num_nodes = structure.edges, structure.num_nodes
        self._set_weight(structure, weight, wait=True)

    def _set_weight(self, structure: Structure, weight: Tensor | None, *, wait: bool) -> None:
        self._adjacency, self._weight = snapshots.take_weight(structure, weight, wait=wait)
        backend = _backends.builder_for(self.device)
        normalize(backend, self._adjacency, self._rule, torch.float32, wait=wait)

    @property
    def num_nodes(self) -> int:
        return self._num_nodes

    @property
    def num_edges(self) -> int:
        """The edges as given, before loops are added."""
        return self._edges.shape[1]

    @property
    def device(self) -> torch.device:
        return self._edges.device

    @property
    def normalization(self) -> str | None:
        return self._rule.normalization

    @property
    def self_loops(self) -> bool:
        return self._rule.loops != "none"

    def with_weights(self, edge_weight: Tensor) -> Graph:
        """The same structure and layout with other weights, in the original edge order."""
        formats.check_weight_form(edge_weight, self._edges)
        graph = Graph.__new__(Graph)
        graph._rule, graph._edges, graph._num_nodes = self._rule, self._edges, self._num_nodes
        if snapshots.must_wait() or self._adjacency is None:
            graph._adjacency, graph._weight = self._adjacency, edge_weight.clone()
        else:
            graph._set_weight(self._adjacency.structure, edge_weight, wait=False)
        return graph

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Graph:
        """This graph on `device`: itself, if it is there already. Laying it out always blocks."""
        edges = self._edges.to(torch.device(device))
        if edges is self._edges:
            return self
        return Graph(
            edges,
            None if self._weight is None else self._weight.to(edges.device),
            num_nodes=self.num_nodes,
            normalization=self.normalization,
            self_loops=self.self_loops,
        )

    def __getstate__(self) -> dict[str, Any]:
        # Copies, since torch.multiprocessing would move the snapshots into shared memory.
        return {
            "version": _FORMAT_VERSION,
            "edge_index": self._edges.clone(),
            "edge_weight": None if self._weight is None else self._weight.detach().clone(),
            "num_nodes": self.num_nodes,
            "normalization": self.normalization,
            "self_loops": self.self_loops,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        _checks.format_version("Graph", state["version"], _FORMAT_VERSION)
        options = {name: state[name] for name in ("num_nodes", "normalization", "self_loops")}
        Graph.__init__(self, state["edge_index"], state["edge_weight"], **options)

    def __repr__(self) -> str:
        return (
            f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, "
            f"weighted={self._weight is not None}, normalization={self.normalization!r}, "
            f"self_loops={self.self_loops}, device='{self.device}')"
        )


torch.serialization.add_safe_globals([Graph])
