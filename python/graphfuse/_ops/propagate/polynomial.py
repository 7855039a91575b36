"""graphfuse::polynomial: sum_k c_k P^k x, for coefficients that stay in a tensor and may be learnt.

The coefficients are [K + 1, C] in compute_dtype. x is [N, D], and its columns take the C of each
row in turn, so C divides D. With g_k = (P^T)^k g, the gradient is sum_k c_k g_k in x and
<g_k, x> in c_k: one sweep gives both, and no hop is stored.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.library import Outputs
from ..._core.tensors import as_matrix, compute_dtype, empty
from ..._graph.groups import ONE_GROUP
from ..._graph.options import Loops, Rule
from ..._graph.structure import Edges, Layout, Size
from ..base import Backward, Gradients, GraphOp
from . import spec
from .recurrence import Recurrence, recurrence_on
from .spec import ONE_HOP, Step
from .weight_gradient import WeightGradient


class Arguments(NamedTuple):
    x: Tensor
    coefficients: Tensor
    weight: Tensor | None
    edges: Tensor
    normalization: str | None
    loops: Loops
    fill: float
    backend: str


class _Polynomial(GraphOp[Arguments, Recurrence]):
    name, signature, inputs = "polynomial", Arguments, ("x", "coefficients", "weight")

    def size(self, args: Arguments) -> Size:
        return args.x.shape[0], args.x.shape[0]

    def bind(self, args: Arguments, layout: Layout) -> Recurrence:
        rule = Rule(args.normalization, args.loops, args.fill)
        return recurrence_on(self.adjacency(args, layout), args.x, args.backend, rule, ONE_HOP)

    def check(self, args: Arguments) -> None:
        x, coefficients = args.x, args.coefficients
        checks.features("x", x)
        fits = x.dim() == coefficients.dim() == 2 and coefficients.numel() > 0
        if not fits or x.shape[1] % coefficients.shape[1]:
            raise ValueError(
                "this program was traced on [N, D] features and [K + 1, D] or [K + 1, 1] "
                f"coefficients, got {list(x.shape)} and {list(coefficients.shape)}"
            )
        self.check_graph(x, args.edges, args.weight)
        checks.same_device("coefficients", coefficients, "the feature tensor", x)

    def forward(self, hop: Recurrence, args: Arguments) -> Outputs:
        x, coefficients = _wide(args.x), args.coefficients
        # On a CPU the coefficients are read at no cost, and one kernel call takes all the steps.
        # That call skips a coefficient of 0, whereas `_horner` spreads the NaN of 0 * inf.
        if x.is_cpu and coefficients.shape[1] == 1 < len(coefficients) and coefficients.all():
            out = hop.kernels.plan(hop.operator(), coefficients[:, 0].tolist(), None, x)(x)[0]
        else:
            (out,) = deque(_horner(hop, x, coefficients, keep=False), maxlen=1)
        return (out.to(args.x.dtype),)

    def backward(self, hop: Recurrence, args: Arguments, given: Backward) -> Gradients:
        x, coefficients, grad = _wide(args.x), args.coefficients, _wide(given.grad)
        for_x, for_coefficients, for_weight = (name in given.wanted for name in self.inputs)
        count, width = coefficients.shape
        kernels, operator = hop.kernels, hop.operator().transpose()
        needs_states = for_weight and count > 1
        states = list(_horner(hop, x, coefficients[1:], keep=True)) if needs_states else []
        collector = WeightGradient(hop) if for_weight else None
        d_x, d_coefficients = empty(x) if for_x else None, empty(coefficients)
        product, buffers = empty(x), (empty(x), empty(x))
        # One coefficient for all columns needs only each row's dot product, which a step can take.
        by_row = for_coefficients and width == 1
        ones = x.new_ones(len(x) if width == 1 else x.numel() // width)
        uncentered, dots = x.new_zeros(2, len(x)), None
        for k in range(count):
            if k:
                if collector is not None:
                    collector.add(0, grad, states.pop())
                work = Step(grad, buffers[k % 2])
                work = work._replace(dot_x=x, dot_moments=uncentered) if by_row else work
                grad, (dots, _) = work.out, kernels.step(operator, work)
            if by_row:
                dots = hop.norm_kernels.row_dots(grad, x, uncentered) if dots is None else dots
                d_coefficients[k : k + 1] = kernels.column_sums(dots[1, :, None], ones, ONE_GROUP)
            elif for_coefficients:
                terms = torch.mul(grad, x, out=product).view(-1, width)
                d_coefficients[k : k + 1] = kernels.column_sums(terms, ones, ONE_GROUP)
            if d_x is not None and k:  # not addcmul, which may round each thread's tail differently
                d_x += _scale(grad, coefficients[k], product)
            elif d_x is not None:
                _scale(grad, coefficients[k], d_x)
        return {
            "x": None if d_x is None else d_x.to(args.x.dtype),
            "coefficients": d_coefficients,
            "weight": None if collector is None else collector.result(args.weight),
        }

    def formula(self, args: Arguments) -> Outputs:
        graph = Edges(args.edges, args.weight, rule=Rule(args.normalization, args.loops, args.fill))
        repeats = args.x.shape[1] // args.coefficients.shape[1]
        return (spec.polynomial(args.x, graph, args.coefficients.repeat(1, repeats)),)


polynomial = _Polynomial()


def _wide(x: Tensor) -> Tensor:
    return as_matrix(x.to(compute_dtype(x.dtype)))


def _scale(x: Tensor, factors: Tensor, out: Tensor) -> Tensor:
    torch.mul(x.view(-1, len(factors)), factors, out=out.view(-1, len(factors)))
    return out


def _horner(hop: Recurrence, x: Tensor, coefficients: Tensor, *, keep: bool) -> Iterator[Tensor]:
    """c_K x, then P of that plus c_(K-1) x, and so on. Unless told to `keep`, it reuses them."""
    z, term, spare = _scale(x, coefficients[-1], empty(x)), empty(x), None
    yield z
    for k in reversed(range(len(coefficients) - 1)):
        out = empty(x) if keep or spare is None else spare
        hop.kernels.step(hop.operator(), Step(z, out, h=_scale(x, coefficients[k], term)))
        z, spare = out, z
        yield z
