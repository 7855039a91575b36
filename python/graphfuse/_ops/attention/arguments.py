"""The checks that the attention functions, their references and their op share."""

import math
from typing import Any

from torch import Tensor

from ... import _advice, _checks
from ..._graph import rectangular
from ..._graph.graph import Graph
from ..dropout.mask import draw_seed
from .kernels import Inputs, Settings

# What each function calls the value, the source and the target.
_NAMES = {
    "gat": ("value", "source_score", "target_score"),
    "gatv2": ("source", "", "target"),
    "dot": ("value", "key", "query"),
}


def check_nodes(kind: str, inputs: Inputs) -> None:
    value_name, source_name, target_name = _NAMES[kind]
    _checks.floating(value_name, value := inputs.value)
    if value.dim() != 3 or 0 in value.shape[1:]:
        raise ValueError(
            f"{value_name} must have shape [S, H, C], with H >= 1 heads of width C >= 1, got "
            f"{list(value.shape)}; give a single head as [S, 1, C]"
        )
    per_node = value.shape[1:2] if kind == "gat" else value.shape[1:]
    _check_shape(target_name, inputs.target, ("T", *per_node), value)
    if kind == "gatv2":
        _check_shape("att", inputs.att, per_node, value)
    else:
        _check_shape(source_name, inputs.source, (value.shape[0], *per_node), value)


def check_edge_term(inputs: Inputs, edges: Tensor) -> None:
    value, _, target, _, edge_attr, edge_proj = inputs
    if edge_proj is None:
        if edge_attr is not None:
            shape = (edges.shape[1], *target.shape[1:])
            _check_shape("edge_attr without edge_proj", edge_attr, shape, value)
    elif edge_attr is None:
        raise ValueError("edge_proj was given without edge_attr; pass both, or leave it out")
    else:
        _check_shape("edge_attr", edge_attr, (edges.shape[1], "F"), value)
        _check_shape("edge_proj", edge_proj, (edge_attr.shape[1], *target.shape[1:]), value)
        if edge_attr.shape[1] == 0:
            raise ValueError("edge_attr has no columns; pass None for no edge features")


def _check_shape(name: str, x: Any, shape: tuple[Any, ...], value: Tensor) -> None:
    """A letter in `shape` stands for any size."""
    _checks.floating(name, x)
    pairs = zip(x.shape, shape, strict=False)
    if x.dim() != len(shape) or not all(isinstance(b, str) or a == b for a, b in pairs):
        raise ValueError(
            f"{name} must have shape [{', '.join(map(str, shape))}], got {list(x.shape)}; the "
            f"messages have [S, H, C] = {list(value.shape)}"
        )
    _checks.same_device(name, x, "the feature tensor", value)


def read_graph(kind: str, inputs: Inputs, graph: Any, read: Any) -> rectangular.Edges:
    """Checks all the tensors. `read` is `rectangular.as_given` or `rectangular.laid_out`."""
    check_nodes(kind, inputs)
    value_name, _, target_name = _NAMES[kind]
    names = value_name, f"len({target_name})"
    edges = graph  # the drop-in layers have read theirs
    if not isinstance(graph, rectangular.Edges):
        given = graph_for(graph, inputs.edge_attr)
        edges = read(inputs.value, given, None, inputs.target.shape[0], names)
    check_edge_term(inputs, edges.pairs)
    if isinstance(graph, Graph) and graph._named_options:
        _advice.warn_once(
            f"attention uses the edges as given, but the graph was built with "
            f"{graph._named_options}, which only the propagations apply; add any self loops to "
            "the edges themselves"
        )
    if edges.weight is not None and inputs.edge_attr is None:
        _advice.warn_once(
            "attention ignores the graph's weights; pass them as edge_attr if they should count"
        )
    return edges


def graph_for(graph: Any, edge_attr: Tensor | None) -> Any:
    """Like new weights, `edge_attr` refers to all that a Graph's SciPy matrix stored."""
    if edge_attr is not None and isinstance(graph, Graph):
        return graph._as_stored or graph
    return graph


def draw_settings(
    kind: str, value: Tensor, factor: Any, dropout: Any, edge_dropout: Any
) -> Settings:
    """Without dropout, torch's generator is left alone."""
    name = "scale" if kind == "dot" else "negative_slope"
    if kind == "dot" and factor is None:
        factor = value.shape[2] ** -0.5
    if not -math.inf < (factor := _checks.number(name, factor)) < math.inf:
        raise ValueError(f"{name} must be finite, got {factor}")
    p, edge_p = _checks.fraction("dropout", dropout), _checks.fraction("edge_dropout", edge_dropout)
    seed, edge_seed = draw_seed(value) if p else None, draw_seed(value) if edge_p else None
    return Settings(kind, factor, p, seed, edge_p, edge_seed)
