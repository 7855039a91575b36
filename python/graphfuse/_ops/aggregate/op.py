"""One pass that takes sums and maxima of messages, or stores them, under autograd.

It is no registered op, since a schema cannot carry a program, and so it runs eagerly only.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._core import compat
from ..._core.tensors import cast, stored
from ..._graph.structure import Adjacency
from . import plain, spec
from .message import program
from .message.lowering import Lacking, lowered
from .message.nodes import EDGE_IDS, Node, evaluate, in_order
from .spec import aggregate_kernels

_REDUCTIONS = {"add_up": "sum", "maximum": "max"}


@dataclass
class _Pass:
    """Its Nodes hold no tensors, so that those are all saved through autograd."""

    backend: str
    adjacency: Adjacency
    results: list[Node]
    sinks: Sequence[str]
    leaves: list[Node]
    dtype: torch.dtype
    code: program.Program | None  # None for a message that runs in chunks

    def run(self, code: program.Program, by_source: bool, operands: Sequence[Any]) -> list[Tensor]:
        seeds = {one.operands[0] for one in code if one.op == "mask"}
        used = {place for one in code for place in one.operands} - seeds
        operands = [
            stored(cast(x, self.dtype)) if place in used else x if place in seeds else None
            for place, x in enumerate(operands)
        ]
        kernels = aggregate_kernels[self.backend]
        return kernels.run(code, self.adjacency, by_source, operands, self.dtype)

    def split(self, inputs: Sequence[Tensor]) -> tuple[dict[Node, Tensor], Sequence[Tensor]]:
        """The leaves' tensors, and the program's operands."""
        return dict(zip(self.leaves, inputs, strict=False)), inputs[len(self.leaves) :]

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor | None]]:
        """The results, and the ties of those that are maxima."""
        (tensors, operands), structure = self.split(inputs), self.adjacency.structure
        if self.code is None:
            found = iter(plain.forward(structure, self.results, self.sinks, tensors, self.dtype))
        else:
            found = iter(self.run(program.pruned(self.code), False, operands))
        pairs = [(next(found), next(found) if sink == "maximum" else None) for sink in self.sinks]
        return [out for out, _ in pairs], [ties for _, ties in pairs]

    def backward(
        self,
        inputs: Sequence[Tensor],
        wanted: Sequence[bool],
        shares: Sequence[Tensor | None],
        peaks: Sequence[Tensor | None],
    ) -> Mapping[int, Tensor | None]:
        """The gradients, by the place of the input: in the operands, or else in the leaves."""
        (tensors, operands), first = self.split(inputs), len(self.leaves)
        if self.code is None:
            places = [place for place in range(first) if wanted[place]]
            leaves, structure = [self.leaves[place] for place in places], self.adjacency.structure
            parts = plain.backward(
                structure, self.results, self.sinks, tensors, leaves, shares, peaks
            )
            return dict(zip(places, parts, strict=True))
        every = [*operands, *(x for pair in zip(shares, peaks, strict=True) for x in pair)]
        has_gradient, grads = tuple(share is not None for share in shares), dict[int, Tensor]()
        for walk in program.derivative(self.code, tuple(wanted[first:]), has_gradient):
            found = self.run(walk.program, walk.by_source, every)
            grads.update(zip((first + place for place in walk.operands), found, strict=True))
        return grads

    @torch.enable_grad()
    def through_formula(
        self, inputs: Sequence[Tensor], wanted: Sequence[bool], grads: Sequence[Tensor | None]
    ) -> Mapping[int, Tensor | None]:
        """`backward` on all edges at once, for second derivatives and batches of gradients."""
        # Views keep the partial derivatives apart when one input was computed from another.
        tensors = {leaf: x.view_as(x) for leaf, x in self.split(inputs)[0].items()}
        (sources, targets), (_, T) = self.adjacency.structure.edges, self.adjacency.structure.size
        every_edge = plain.Chunk.of_all(self.adjacency.structure.edges)
        found = evaluate(self.results, every_edge.gather(tensors), len(sources))
        found = [x.to(self.dtype) for x in found]
        used = [
            (x if sink == "store" else spec.formula(x, targets, T, _REDUCTIONS[sink]), grad)
            for x, sink, grad in zip(found, self.sinks, grads, strict=True)
            if grad is not None and x.requires_grad
        ]
        views = {place: x for place, x in enumerate(tensors.values()) if wanted[place]}
        if not used:
            return {}
        outputs, seeds = [y for y, _ in used], [grad.view_as(y) for y, grad in used]
        parts = torch.autograd.grad(
            outputs, [*views.values()], seeds, create_graph=True, allow_unused=True
        )
        return dict(zip(views, parts, strict=True))


def _rounding() -> object:
    """What the last bits of torch's matrix products depend on."""
    return torch.get_num_threads(), compat.matmul_precision()


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: _Pass, known: Sequence[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        outs, ties = (known, [None] * len(known)) if known else plan.forward(inputs)
        peaks = [None if count is None else out for out, count in zip(outs, ties, strict=True)]
        ctx.plan, ctx.rounding = plan, _rounding()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *peaks, *ties)
        return tuple(outs)

    @staticmethod
    @compat.on_one_thread_if_forked
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        plan, inputs, kept = ctx.plan, saved[: len(wanted)], saved[len(wanted) :]
        peaks, ties = kept[: len(grads)], kept[len(grads) :]
        with torch.autocast(plan.adjacency.structure.edges.device.type, enabled=False):
            if torch.is_grad_enabled() or any(map(compat.is_batched, grads)):
                found = plan.through_formula(inputs, wanted, grads)
            else:
                if plan.code is None and "maximum" in plan.sinks and ctx.rounding != _rounding():
                    outs, ties = plan.forward(inputs)  # no message might equal the old peaks
                    peaks = [None if x is None else out for x, out in zip(peaks, outs, strict=True)]
                found = plan.backward(inputs, wanted, list(map(_share, grads, peaks, ties)), peaks)
        if not compat.is_graph_retained():
            ctx.plan = None  # otherwise a loss that is kept would keep the layout
        return None, None, *map(found.get, range(len(wanted)))


def _share(grad: Tensor | None, peaks: Tensor | None, ties: Tensor | None) -> Tensor | None:
    """What each message gets, unless it lies below its peak. All have a part in a NaN."""
    if grad is None or peaks is None or ties is None:
        return grad
    return (grad / ties).masked_fill_(peaks != peaks, torch.nan)


def _program(
    backend: str, edges: Tensor, results: Sequence[Node], sinks: Sequence[str], dtype: torch.dtype
) -> tuple[program.Program | None, list[Tensor]]:
    if backend == "torch" or edges.shape[1] == 0:
        raise Lacking("the back end is plain torch" if edges.shape[1] else "there are no edges")
    code, operands = lowered(results, sinks, dtype, edges.device)
    if not aggregate_kernels[backend].accepts(program.pruned(code), torch.is_grad_enabled()):
        raise Lacking("the message is too large for the kernels")
    return code, operands


def reduce(
    backend: str,
    adjacency: Adjacency,
    results: Sequence[Node],
    sinks: Sequence[str],
    known: Sequence[Tensor] = (),
) -> tuple[tuple[Tensor, ...], str | None]:
    """[T, width] in float32 or float64 for each result, by its sink: "add_up" or "maximum".

    The sink "store" gives [E, width]. Sums that are `known` already only get their backward.
    Beside the results is the reason, if they were taken in chunks.
    """
    nodes, edges = in_order(results), adjacency.structure.edges
    is_double = any(node.dtype == torch.float64 and node.form.outer for node in nodes)
    dtype = torch.float64 if is_double else torch.float32
    try:
        (code, operands), why = _program(backend, edges, results, sinks, dtype), None
    except Lacking as lack:
        code, operands, why = None, [], str(lack)

    bare, tensors = {EDGE_IDS: EDGE_IDS}, {}
    for node in nodes:
        if node.tensor is None:
            bare[node] = node.with_parents(bare.__getitem__)
        else:
            bare[node] = replace(node, tensor=None)
            tensors[bare[node]] = node.tensor
    plan = _Pass(backend, adjacency, [bare[x] for x in results], sinks, list(tensors), dtype, code)
    return _Reduce.apply(plan, known, *tensors.values(), *operands), why
