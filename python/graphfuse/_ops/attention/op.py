"""graphfuse::attention, and the checks of its tensors' shapes. spec.py has the formulas."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._core import checks
from ..._core.library import Outputs
from ..._core.tensors import cast, compute_dtype, stored
from ..._graph import derived
from ..._graph.structure import Adjacency, Edges, Layout, Size
from ..base import Backward, Binding, Gradients, GraphOp
from . import spec
from .spec import Inputs, Kept, Settings, attention_kernels, keeps_tilt

# What each public function calls the value, the source and the target.
NAMES = {
    "gat": ("value", "source_score", "target_score"),
    "gatv2": ("source", "", "target"),
    "dot": ("value", "key", "query"),
}


class Arguments(NamedTuple):
    value: Tensor
    source: Tensor | None
    target: Tensor
    att: Tensor | None
    edge_attr: Tensor | None
    edge_proj: Tensor | None
    edges: Tensor
    kind: str
    factor: float
    dropout: float
    seed: Tensor | None
    edge_dropout: float
    edge_seed: Tensor | None
    backend: str
    keep: bool
    wants_scores: bool
    new_loops: bool = False  # attend over `derived.with_new_loops`, whose layout is then shared

    @property
    def inputs(self) -> Inputs:
        term = self.edge_attr, self.edge_proj
        return Inputs(self.value, self.source, self.target, self.att, *term)

    @property
    def settings(self) -> Settings:
        dropouts = self.dropout, self.seed, self.edge_dropout, self.edge_seed
        return Settings(self.kind, self.factor, *dropouts)


@dataclass
class _Bound(Binding):
    adjacency: Adjacency


class _Attention(GraphOp[Arguments, _Bound]):
    """Returns the result, the scores if they are wanted, and with `keep` a Kept."""

    name, signature, inputs = "attention", Arguments, Inputs._fields
    num_outputs, num_differentiable, num_kept = 5, 2, 3

    def size(self, args: Arguments) -> Size:
        return args.value.shape[0], args.target.shape[0]

    def bind(self, args: Arguments, layout: Layout) -> _Bound:
        adjacency = self.adjacency(args, layout)
        if args.new_loops:
            looped = derived.looped_structure(adjacency.structure).edges
            check_edge_term(args.inputs, looped.pairs)
            adjacency = self.adjacency(args, looped.layout)
        return _Bound(adjacency)

    def check(self, args: Arguments) -> None:
        check_nodes(args.kind, args.inputs)
        self.check_graph(args.value, args.edges)
        if not args.new_loops:
            check_edge_term(args.inputs, args.edges)
        elif args.wants_scores:
            raise ValueError("the number of scores would depend on how many loops are replaced")

    def fake(self, args: Arguments) -> Outputs:
        value, wide = args.value, compute_dtype(args.value.dtype)
        shape = (args.target.shape[0], *value.shape[1:])
        extras = [
            (args.wants_scores, (args.edges.shape[1], shape[1])),
            (args.keep, shape),
            (args.keep, (*shape[:2], 2)),
            (args.keep and keeps_tilt(args.inputs, args.settings, args.wants_scores), shape),
        ]
        others = (value.new_empty(size, dtype=wide) if wanted else None for wanted, size in extras)
        return value.new_empty(shape), *others

    def forward(self, bound: _Bound, args: Arguments) -> Outputs:
        problem = bound.adjacency, args.inputs.map(stored), args.settings
        out, scores, kept = attention_kernels[args.backend].forward(
            *problem, args.keep, args.wants_scores
        )
        return out, scores, *(kept or (None, None, None))

    def backward(self, bound: _Bound, args: Arguments, given: Backward) -> Gradients:
        inputs, kept, d_scores = args.inputs.map(stored), given.kept, given.grads[1]
        if kept[0] is None:
            kept = self.forward(bound, args._replace(keep=True))[2:]
        found = attention_kernels[args.backend].backward(
            bound.adjacency,
            inputs,
            args.settings,
            Kept._make(x if x is None else stored(x) for x in kept),
            stored(given.grad),
            stored(d_scores) if args.wants_scores and d_scores is not None else None,
            for_attr="edge_attr" in given.wanted,
            for_proj="edge_proj" in given.wanted,
        )
        return {x: cast(getattr(found, x), getattr(inputs, x).dtype) for x in given.wanted}

    def formula(self, args: Arguments) -> Outputs:
        edges = Edges(args.edges, None, self.size(args))
        edges = derived.with_new_loops(args.value, edges).edges if args.new_loops else edges
        out, scores, _ = spec.formula(args.inputs, edges.pairs, args.settings)
        return out, scores if args.wants_scores else None


attention = _Attention()


def check_nodes(kind: str, inputs: Inputs) -> None:
    value_name, source_name, target_name = NAMES[kind]
    checks.floating(value_name, value := inputs.value)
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


def _check_shape(name: str, x: Tensor, shape: tuple[int | str, ...], value: Tensor) -> None:
    """A letter in `shape` stands for any size."""
    checks.floating(name, x)
    fits = x.dim() == len(shape)
    for found, wanted in zip(x.shape, shape, strict=False):
        fits = fits and (isinstance(wanted, str) or found == wanted)
    if not fits:
        raise ValueError(
            f"{name} must have shape [{', '.join(map(str, shape))}], got {list(x.shape)}; the "
            f"messages have [S, H, C] = {list(value.shape)}"
        )
    checks.same_device(name, x, "the feature tensor", value)
