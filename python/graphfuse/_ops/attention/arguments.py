"""The checks that the attention functions, their references and their op share."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import _checks, _torch
from ..._graph import formats, intake
from ..._graph.edges import Edges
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


def read_call(
    read: Callable[[Tensor, object, intake.Need], Edges], kind: str, inputs: Inputs, graph: object
) -> tuple[Inputs, Edges]:
    """Checks all the tensors, and drops DGL's last axis of 1. `read` is one of `intake`'s."""
    if kind == "gat":
        value, source, target, _, attr, proj = inputs
        attr = _without_unit_axis(attr) if proj is None else attr
        source, target = _without_unit_axis(source), _without_unit_axis(target)
        inputs = Inputs(value, source, target, None, attr, proj)
    check_nodes(kind, inputs)
    intake.options_of(graph).check_unused("attention")
    value_name, _, target_name = _NAMES[kind]
    names = value_name, f"len({target_name})"
    edges = read(
        inputs.value, graph, intake.Need(inputs.value.shape[0], inputs.target.shape[0], names)
    )
    check_edge_term(inputs, edges.pairs)
    weight = edges.weight
    if weight is not None and (_torch.is_traced(weight) or formats.unless_ones(weight) is not None):
        raise ValueError(
            "attention uses only which edges there are, but the graph has weights; pass the edges "
            "without them, and give them as edge_attr if they should count"
        )
    return inputs, edges


def _without_unit_axis(scores: Any) -> Any:
    has_one = isinstance(scores, Tensor) and scores.dim() == 3 and scores.shape[2] == 1
    return scores[..., 0] if has_one else scores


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
