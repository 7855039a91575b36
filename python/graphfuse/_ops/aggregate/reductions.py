"""Each reduction of messages, as passes of sums and maxima and a little work on the nodes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core import outcomes
from ..._core.tensors import cast, compute_dtype
from ..._graph.degrees import degrees_of
from ..._graph.structure import Adjacency, Edges
from ..spmm import api as spmm
from . import op
from .message import nodes, rewrites
from .message.nodes import Node, aten, call

_LEAST_NORMAL = 1 << 23  # the bits of the least float32 that no processor flushes to zero


class Reducer:
    def __init__(self, backend: str, edges: Edges) -> None:
        assert edges.structure is not None
        self._backend, self._edges = backend, edges
        self._adjacency = Adjacency.of(edges.structure)
        self.has_run_in_chunks = False

    def reduce(self, messages: Sequence[Node], reduces: Sequence[str]) -> list[Tensor]:
        pairs = list(zip(messages, reduces, strict=True))
        linears = [rewrites.last_linear(x) if how in ("sum", "mean") else None for x, how in pairs]
        inner = self._moved([y.x if y else x for x, y in zip(messages, linears, strict=True)])
        if len(inner) == 1 and not linears[0] and (copy := _as_weighted_copy(inner[0])):
            outcomes.note(outcomes.FUSED)
            edges = self._edges if copy[1] is None else self._edges.with_weight(copy[1])
            return [_shaped(spmm.apply(copy[0], edges, reduces[0], states_targets=True), inner[0])]

        signed = [
            call(aten.neg.default, x) if how == "min" else x
            for x, how in zip(inner, reduces, strict=True)
        ]
        sinks = ["add_up" if how in ("sum", "mean") else "maximum" for how in reduces]
        outs = self._run(signed, sinks)
        return [
            _shaped(self._finish(out, how, linear), message)
            for out, (message, how), linear in zip(outs, pairs, linears, strict=True)
        ]

    def counts(self) -> Tensor:
        """Of each target's edges."""
        return degrees_of(self._adjacency.structure)["target"].counts

    def each(self, message: Node) -> Tensor:
        """The messages themselves. Nothing that they are made from is stored."""
        (out,) = self._run(self._moved([message]), ["store"])
        return _shaped(out, message)

    def first_extreme(self, message: Node, how: str) -> tuple[Tensor, Tensor] | None:
        """Each "max" or "min", and the first edge that has it, or else E.

        That edge gets all of the gradient. None if some peak is not finite, or has been rounded.
        """
        (message,), pairs = self._moved([message]), self._edges.pairs
        num_edges, counts = pairs.shape[1], self.counts()
        # The kernels compare only floats. Those with these bits have the order of the edges.
        bits = torch.arange(_LEAST_NORMAL, _LEAST_NORMAL + num_edges, device=pairs.device).int()
        shape = [1] * (len(message.shape) - 1)
        ranks = nodes.leaf(bits.view(torch.float32).view(-1, *shape), "edge")

        def where_equal(a: Node, b: Tensor, then: Node, otherwise: float) -> Node:
            differs = call(aten.ne.Tensor, a, nodes.leaf(b, "target"))
            return call(
                aten.masked_fill.Scalar,
                call(aten.expand.default, then, message.shape),
                differs,
                otherwise,
            )

        with torch.no_grad():
            (peaks,) = self.reduce([message], [how])
            (firsts,) = self.reduce([where_equal(message, peaks, ranks, torch.inf)], ["min"])
        if not (peaks.isfinite().all() & firsts.isfinite().all()):
            return None
        edges = (firsts.view(torch.int32).long() - _LEAST_NORMAL).masked_fill_(
            counts.view(-1, *shape) == 0, num_edges
        )
        if not (torch.is_grad_enabled() and message.needs_grad):
            return peaks, edges
        winners, known = where_equal(ranks, firsts, message, 0.0), peaks.reshape(len(peaks), -1)
        known = known.to(compute_dtype(known.dtype), copy=True)
        (out,) = self._run([winners], ["add_up"], [known])
        return _shaped(out, message), edges

    def softmax(self, score: Node, value: Node) -> Tensor:
        """One pass finds the peaks, and a second the result. Neither is differentiated.

        Backward takes the same function as out + sum(w (value - out)) / sum(w), for a fixed `out`.
        A score's gradient then has that difference as a factor, where it would otherwise be left
        over from two large sums.
        """
        like, dtype = value, compute_dtype(torch.promote_types(score.dtype, value.dtype))
        score, value = (nodes.cast(x, dtype) for x in self._moved([score, value]))
        run, sinks = self._run, ["add_up"] * 2

        def by_target(x: Tensor, shaped: Node) -> Tensor:
            return cast(x, dtype).view(len(x), *shaped.shape[1:])

        with torch.no_grad():
            # The peak is finite, so that a score of -inf has the weight 0.
            peaks = by_target(run([score], ["maximum"])[0], score).clamp_min_(
                torch.finfo(dtype).min
            )
            power = call(
                aten.exp.default, call(aten.sub.Tensor, score, nodes.leaf(peaks, "target"))
            )
            totals, sums = run([power, call(aten.mul.Tensor, power, value)], sinks)
            out = by_target(sums, value) / by_target(totals.masked_fill_(totals == 0, 1), score)
        if not (torch.is_grad_enabled() and (score.needs_grad or value.needs_grad)):
            return cast(out, like.dtype)
        excess = call(
            aten.mul.Tensor, power, call(aten.sub.Tensor, value, nodes.leaf(out, "target"))
        )
        totals, zeros = run([power, excess], sinks, known=(totals.clone(), sums.detach().zero_()))
        return cast(out + by_target(zeros, value) / by_target(totals, score), like.dtype)

    def _run(
        self, results: Sequence[Node], sinks: Sequence[str], known: Sequence[Tensor] = ()
    ) -> tuple[Tensor, ...]:
        outs, why = op.reduce(self._backend, self._adjacency, results, sinks, known)
        outcomes.note(outcomes.IN_CHUNKS if why else outcomes.FUSED, why or "")
        self.has_run_in_chunks |= why is not None
        return outs

    def _moved(self, messages: Sequence[Node]) -> list[Node]:
        structure = self._adjacency.structure
        if structure.edges.shape[1] == 0 or all(x.op is None for x in messages):
            return list(messages)
        return rewrites.hoisted(
            rewrites.with_linear_maps_spread(messages, self.each), degrees_of(structure)
        )

    def _finish(self, out: Tensor, how: str, linear: rewrites.Linear | None) -> Tensor:
        if how == "sum" and linear is None:
            return out
        counts = self.counts()[:, None]
        if how in ("max", "min"):
            return (out if how == "max" else -out).masked_fill(counts == 0, 0)
        if how == "mean":
            out, counts = out / counts.clamp_min(1), counts.clamp_max(1)
        if linear is not None:
            out = out @ cast(linear.matrix, out.dtype)
            out = out if linear.bias is None else out + counts * cast(linear.bias, out.dtype)
            out = out.masked_fill(counts == 0, 0)  # a gradient there, even NaN, reaches no edge
        return out


def _shaped(out: Tensor, message: Node) -> Tensor:
    shape = (len(out), *message.shape[1:])
    # Autograd refuses an edit in place to a view of one of a Function's several results.
    return cast(out if out.shape == shape else aten._unsafe_view(out, shape), message.dtype)


def _as_weighted_copy(message: Node) -> tuple[Tensor, Tensor | None] | None:
    """x as [S, D] and any weights [E] or [E, H], if `spmm` can take the message."""
    factors = message.args if message.op is aten.mul.Tensor else [message]
    found = {x.side: x.tensor for x in factors if isinstance(x, Node) and x.tensor is not None}
    x, weight = found.get("source"), found.get("edge")
    if x is None or x.numel() == 0 or (x.dtype, x.shape[1:]) != (message.dtype, message.shape[1:]):
        return None
    if len(factors) == 1:
        return x.reshape(len(x), -1), None
    if weight is None or weight.shape[2:].numel() > 1:
        return None
    if weight.shape[1:].numel() == 1:
        return x.reshape(len(x), -1), weight.reshape(len(weight))
    return (x.flatten(1), weight.flatten(1)) if x.shape[2:].numel() > 1 else None
