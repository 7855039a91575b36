"""The checks that edge_softmax, its reference and its op share."""

from typing import Any

from torch import Tensor

from ... import _checks
from ..._graph import formats
from ..._graph.graph import Graph
from ..._graph.structure import Size


def read_graph(score: Any, graph: Any, num_targets: Any) -> tuple[Tensor, Size | None]:
    """The edges, checked in all but their values, and the size if the graph states it."""
    _checks.floating("score", score)
    wanted = None if num_targets is None else _checks.count("num_targets", num_targets)
    size: Size | None
    if isinstance(graph, Graph):
        edges, size = (graph._as_stored or graph)._edges, graph._size
    elif formats.is_a(graph, "torch_geometric", "EdgeIndex"):  # its sizes are only lower bounds
        edges, size = formats.read(graph.as_tensor()).edges, None
    else:
        edges, _, size = formats.read(graph)
    if size is not None and wanted is not None and wanted != size[1]:
        raise ValueError(f"num_targets is {wanted}, but the graph has {size[1]} targets")
    if score.dim() == 0 or score.shape[0] != edges.shape[1]:
        raise ValueError(
            f"score must have shape [{edges.shape[1]}] or [{edges.shape[1]}, H], a row for each "
            f"edge, got {list(score.shape)}"
        )
    _checks.same_device("the graph", edges, "score", score)
    return edges, size


def by_head(score: Tensor) -> Tensor:
    return score[:, None] if score.dim() == 1 else score.flatten(1)
