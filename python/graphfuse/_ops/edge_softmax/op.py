"""graphfuse::edge_softmax, on [E, H] scores."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._core import checks
from ..._core.library import Outputs
from ..._core.tensors import stored
from ..._graph.structure import Adjacency, Bounds, Layout
from ..base import Backward, Binding, Gradients, GraphOp
from . import spec
from .spec import edge_softmax_kernels


class Arguments(NamedTuple):
    score: Tensor
    edges: Tensor
    num_sources: int | None  # None where only the ids can tell
    num_targets: int | None
    backend: str


@dataclass
class _Bound(Binding):
    adjacency: Adjacency


def check_rows(score: Tensor, edges: Tensor) -> None:
    if score.dim() == 0 or score.shape[0] != edges.shape[1]:
        raise ValueError(
            f"score must have shape [{edges.shape[1]}] or [{edges.shape[1]}, H], a row for each "
            f"edge, got {list(score.shape)}"
        )


class _EdgeSoftmax(GraphOp[Arguments, _Bound]):
    """Backward forms the weights again, since the caller may have changed them in place."""

    name, signature, inputs = "edge_softmax", Arguments, ("score",)

    def size(self, args: Arguments) -> Bounds:
        return args.num_sources, args.num_targets

    def bind(self, args: Arguments, layout: Layout) -> _Bound:
        return _Bound(self.adjacency(args, layout))

    def check(self, args: Arguments) -> None:
        checks.floating("score", score := args.score)
        self.check_graph(score, args.edges)
        check_rows(score, args.edges)
        if score.dim() != 2:
            raise ValueError(f"this program was traced on [E, H] scores, got {list(score.shape)}")

    def forward(self, bound: _Bound, args: Arguments) -> Outputs:
        softmax = edge_softmax_kernels[args.backend].softmax
        return (softmax(bound.adjacency, stored(args.score), None),)

    def backward(self, bound: _Bound, args: Arguments, given: Backward) -> Gradients:
        softmax = edge_softmax_kernels[args.backend].softmax
        return {"score": softmax(bound.adjacency, stored(args.score), stored(given.grad))}

    def formula(self, args: Arguments) -> Outputs:
        return (spec.formula(args.score, args.edges[1], args.num_targets),)


edge_softmax = _EdgeSoftmax()
