"""The public Graph."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._core import backends, checks, compat
from .._core.public import check_format, leaf, public
from . import formats, snapshots
from .normalization import normalize
from .options import Normalization, Options, SelfLoops
from .structure import Adjacency, Edges, Size, Structure

_FORMAT_VERSION = 2  # in this format, num_nodes may be a pair


@public()
class Graph:
    """A validated snapshot of a graph, laid out once and cheap to reuse.

    Args:
        adjacency: an `edge_index` ([2, E], row 0 the source; torch or NumPy), a (source, target)
            pair, PyG's `EdgeIndex` or `Data`, a DGL graph or block, or a sparse matrix M (torch,
            torch_sparse or SciPy), which means `M @ x`.
        edge_weight: [E]. Duplicate edges add up. A Parameter is held, and read in every call.
            Other weights that need a gradient go to `with_weights`.
        num_nodes: N, if the format does not state it and the last nodes may be isolated; or
            (S, T) for S sources and T targets. The propagations need S = T.
        normalization: "sym" for deg^-1/2 A deg^-1/2, "rw" for deg^-1 A, None for A itself.
        self_loops: give each node that has no loop one of weight 1.

    An option that is left out is up to the layer. For a function it is "sym", or True.

    >>> graph = gf.Graph(torch.tensor([[0, 1], [1, 2]]), num_nodes=4)
    >>> graph.num_nodes, graph.num_edges
    (4, 2)
    """

    @compat.on_one_thread_if_forked
    def __init__(
        self,
        adjacency: object,
        edge_weight: Tensor | None = None,
        *,
        num_nodes: int | tuple[int, int] | None = None,
        normalization: Normalization = ...,
        self_loops: SelfLoops = ...,
    ) -> None:
        self._options = Options(normalization, self_loops)
        self._options.rule()  # refuses an unknown normalisation
        given = None if num_nodes is None else _checked_size(num_nodes)
        edges, weight, stated, *_ = formats.read_weighted(
            adjacency, edge_weight, given or (None, None)
        )
        if given is not None and stated is not None and given != stated:
            found = stated[0] if stated[0] == stated[1] else stated
            raise ValueError(f"num_nodes is {num_nodes}, but the adjacency has {found} nodes")
        own = getattr(adjacency, "edge_weight", None) if edge_weight is None else edge_weight
        weight = own if isinstance(own, Parameter) else weight  # and not a view of it
        if weight is not None and weight.requires_grad and not isinstance(weight, Parameter):
            raise ValueError(
                "these weights need a gradient, but a Graph would keep today's values for ever; "
                "build it from the edges alone and call graph.with_weights(weights) in every "
                "forward pass, or pass a Parameter, or weights.detach() if a snapshot is meant"
            )
        batch = formats.batch_of(adjacency)
        self._batch = batch and formats.Batch(batch.ids.clone(), batch.size)
        self._is_weighted = weight is not None  # even with weights that are all 1
        self._held: Tensor | None = weight if isinstance(weight, Parameter) else None
        weight = weight if self._held is None else None
        self._adjacency: Adjacency | None = None  # keeps the layouts alive
        self._stored: Tensor | None = None  # see `__setstate__`

        size = given or stated
        if size is None and not torch.compiler.is_compiling() and compat.values_are_hidden():
            size, _ = formats.check_ids(edges, None)
        if size is not None and compat.values_are_hidden():  # the op that gets them checks them
            self._edges, self._size = edges.clone(), size
            self._weight = None if weight is None else weight.clone()
        else:
            self._take_snapshot(edges, weight, size)

    @compat.untraced
    def _take_snapshot(self, edges: Tensor, weight: Tensor | None, size: Size | None) -> None:
        structure = snapshots.take_structure(edges, size and (int(size[0]), int(size[1])))
        self._edges, self._size = structure.edges, structure.size
        if self._options.self_loops is not ... and structure.loops is not None:
            num_looped = len(structure.edges[0, structure.loops].unique())
            self._options = self._options._replace(has_every_loop=num_looped == self.num_sources)
        self._set_weight(structure, formats.unless_ones(weight), wait=True)

    @compat.on_one_thread_if_forked
    def _set_weight(self, structure: Structure, weight: Tensor | None, *, wait: bool) -> None:
        self._adjacency, self._weight = snapshots.take_weight(structure, weight)
        # Normalising now refuses bad weights, and spares a GPU the work later.
        if self.num_sources == self.num_targets and (weight is not None or not self._edges.is_cpu):
            backend = backends.builder_for(self.device)
            normalize(backend, self._adjacency, self._options.rule(), torch.float32, wait=wait)

    def _as_edges(self) -> Edges:
        adjacency = None if torch.compiler.is_compiling() else self._adjacency
        edges = Edges(self._edges, self._weight, self._size, adjacency)
        if self._held is None:
            return edges
        if compat.is_exporting_without_dynamo() and self._held.requires_grad:
            raise RuntimeError(
                "torch.export would make a constant of the Parameter that this Graph holds; call "
                "graph.with_weights(parameter) in forward, or export with strict=True"
            )
        return edges.with_weight(formats.without_unit_axis(self._held).to(self._edges.device))

    def _copy(self) -> Graph:
        graph = Graph.__new__(Graph)
        graph._edges, graph._size, graph._adjacency = self._edges, self._size, self._adjacency
        graph._options, graph._batch, graph._stored = self._options, self._batch, self._stored
        graph._weight, graph._held, graph._is_weighted = self._weight, self._held, self._is_weighted
        return graph

    __copy__ = _copy  # a copy through the state would cut the weights off from their history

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
        return (self._edges if self._stored is None else self._stored).shape[1]

    @property
    def device(self) -> torch.device:
        return self._edges.device

    @property
    def normalization(self) -> str | None:
        return self._options.rule().normalization

    @property
    def self_loops(self) -> bool:
        return self._options.rule().loops != "none"

    @leaf
    def with_weights(self, edge_weight: Tensor) -> Graph:
        """The same structure and layout with other weights [E], in the original edge order.

        Weights that an optimiser may move, such as a Parameter, are held and read in every call.
        """
        graph = self._copy()
        if self._stored is not None:
            graph._take_snapshot(self._stored, None, self._size)
        formats.check_weight_form(weight := formats.without_unit_axis(edge_weight), graph._edges)
        graph._weight, graph._held, graph._is_weighted, graph._stored = None, None, True, None
        if compat.values_are_hidden() or graph._adjacency is None:
            graph._weight = weight.clone()
        elif compat.may_be_optimized(edge_weight):
            graph._held = edge_weight
        else:
            graph._set_weight(graph._adjacency.structure, weight, wait=False)
        return graph

    @compat.on_one_thread_if_forked
    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Graph:
        """This graph on `device`: itself, if it is there already. Laying it out always blocks."""
        if (edges := self._edges.to(torch.device(device))) is self._edges:
            return self
        graph, device = self._copy(), edges.device
        graph._batch = self._batch and self._batch._replace(ids=self._batch.ids.to(device))
        graph._stored = None if self._stored is None else self._stored.to(device)
        weight = None if self._weight is None else self._weight.to(device)
        graph._take_snapshot(edges, weight, self._size)
        return graph

    def __getstate__(self) -> dict[str, object]:
        # Copies, since whoever gets the state may edit it or move it into shared memory.
        weight = None if self._weight is None else self._weight.detach().clone()
        if self._held is not None and not (weight := self._held).is_leaf:
            raise RuntimeError(
                "this Graph holds a view of a Parameter, which a copy could not follow; give it "
                "the Parameter itself, or call with_weights in every forward pass"
            )
        state = {
            "version": 1 if self.num_sources == self.num_targets else _FORMAT_VERSION,
            "edge_index": self._edges.clone(),
            "edge_weight": weight,
            **{name: getattr(self, name) for name in ("num_nodes", "normalization", "self_loops")},
            "is_weighted": self._is_weighted,
        }
        if self._options.are_named:
            state["unset"] = [
                name for name, value in self._options._asdict().items() if value is ...
            ]
        if self._batch is not None:
            state["batch"] = tuple(self._batch)
        return state if self._stored is None else state | {"as_stored": self._stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("Graph", state["version"], _FORMAT_VERSION)
        weight, unset = state["edge_weight"], state.get("unset")
        names = {"num_nodes", "normalization", "self_loops"}.difference(unset or ())
        is_held = weight is not None and compat.may_be_optimized(weight)
        options = {name: state[name] for name in names}
        Graph.__init__(self, state["edge_index"], None if is_held else weight, **options)
        self._held = weight if is_held else None
        self._is_weighted = state.get("is_weighted", weight is not None)
        self._options = self._options._replace(are_named=unset is not None)
        self._batch = formats.Batch(*state["batch"]) if "batch" in state else None
        # An older pickle of a SciPy matrix has all its stored entries, to which new weights refer.
        self._stored = state.get("as_stored")

    def __repr__(self) -> str:
        is_weighted = self._weight is not None or self._held is not None
        return (
            f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, "
            f"weighted={is_weighted}, normalization={self.normalization!r}, "
            f"self_loops={self.self_loops}, device='{self.device}')"
        )


def _checked_size(num_nodes: Any) -> Size:
    sources = targets = num_nodes
    if isinstance(num_nodes, (tuple, list)) and len(num_nodes) == 2:
        sources, targets = num_nodes
    return checks.count("num_nodes", sources), checks.count("num_nodes", targets)


def _for_a_process(graph: Graph) -> tuple[Callable[..., Graph], tuple[bytes, dict[str, object]]]:
    """By value, since torch would share the state's copies and free them before they are read.

    A held weight travels as torch sends it, so it stays the one that a model beside it holds.
    """
    state = graph.__getstate__()
    is_held = graph._held is not None and state["edge_weight"] is graph._held
    held = {"edge_weight": state.pop("edge_weight")} if is_held else {}
    return _in_a_process, (pickle.dumps(state), held)


def _in_a_process(state: bytes, held: dict[str, object]) -> Graph:
    graph = Graph.__new__(Graph)
    graph.__setstate__(pickle.loads(state) | held)
    return graph


ForkingPickler.register(Graph, _for_a_process)
torch.serialization.add_safe_globals([Graph])
