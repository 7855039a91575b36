"""`aggregate`."""

import contextlib
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._core import backends, checks, compat
from ..._core.public import leaf, public
from ..._graph import formats, intake
from ..._graph.structure import Edges
from ..across_ranks import Sharded
from . import spec
from .capture.deferred import Deferred
from .message.nodes import Node, aten, call
from .message.trace import SIDES, Message, rebuilt, tensors_in, trace
from .reductions import Reducer

Rows = Tensor | Sequence[Tensor] | None
T = TypeVar("T", Tensor, Node)
_REDUCTIONS = {name: name for name in ("sum", "mean", "max", "min")}
_REDUCTIONS |= {"add": "sum", "amax": "max", "amin": "min"}


@public()
@leaf
def aggregate(
    graph: object,
    message: Message,
    reduce: str | Sequence[str] = "sum",
    *,
    source: Rows = None,
    target: Rows = None,
    edge: Rows = None,
    num_targets: int | None = None,
) -> Any:
    """out_i = reduce(message(source_j, target_i, edge_ij)) over the edges j -> i, or else zeros.

    The message is ordinary torch code, and nothing that it computes is stored for each edge. What
    it closes over is read in each call, and gets its gradient.

    Args:
        graph: a Graph without weights, anything that Graph accepts, or a ShardedGraph.
        message: a function of one edge. It gets the three inputs with a row for each edge.
        reduce: "sum", "mean", "max" or "min". If it or the message's result is a tuple, the result
            is one too. With "softmax" the message returns (score, value), and the result is the
            sum of softmax(score) * value.
        source, target, edge: with S, T and E rows. Each is a tensor, a tuple of them, or None.
        num_targets: T, if `graph` does not state it. By default the rows of `target`, or S.

    >>> x, edges = torch.tensor([[1.0], [5.0], [3.0]]), torch.tensor([[0, 1, 2], [0, 0, 1]])
    >>> gf.aggregate(edges, lambda x_j, x_i, e: x_j - x_i, "max", source=x, target=x).flatten()
    tensor([ 4., -2.,  0.])
    """
    run = _by_formula if backends.is_reference() else _fused
    return run(graph, message, _checked_reduce(reduce), (source, target, edge), num_targets)


@compat.untraced
@compat.on_one_thread_if_forked
def _fused(
    graph: object, message: Message, reduce: Any, inputs: Sequence[Rows], num_targets: int | None
) -> Any:
    inputs = [rebuilt(rows, map(_real, tensors_in(rows))) for rows in inputs]
    if isinstance(graph, Sharded):
        with graph._own_part("aggregate", lambda: _checked_rows(inputs), num_targets) as part:
            local = [rebuilt(rows, iter(own)) for rows, own in zip(inputs, part.rows, strict=True)]
            return _reduce(part.edges, message, reduce, local, part.rank)
    return _reduce(_edges(graph, inputs, num_targets), message, reduce, inputs, 0)


def _real(x: Tensor) -> Tensor:
    """A captured layer may give out a stand-in, whose ops give plain tensors."""
    return x.view_as(x) if isinstance(x, Deferred) else x


def _reduce(edges: Edges, message: Message, reduce: Any, inputs: Sequence[Rows], rank: int) -> Any:
    if any(compat.is_traced(x) or compat.has_own_ops(x) for x in tensors_in(inputs)):
        raise NotImplementedError(
            "aggregate runs eagerly and under torch.compile, but not under torch.export, a trace "
            "or torch.func, nor inside a message; use graphfuse.reference.aggregate there"
        )
    device = edges.pairs.device
    found = trace(message, inputs, device, rank)
    reducer = Reducer(backends.name_for(device), edges)
    with torch.autocast(device.type, enabled=False):  # its casts have been recorded
        if reduce == "softmax":
            score, value, shape = _score_and_value(found, Node)
            return reducer.softmax(call(aten.view.default, score, shape), value)
        messages, reduces, is_one = _paired(found, reduce, Node)
        outs = reducer.reduce(messages, reduces)
    return outs[0] if is_one else tuple(outs)


def _by_formula(
    graph: object, message: Message, reduce: Any, inputs: Sequence[Rows], num_targets: int | None
) -> Any:
    edges = _edges(graph, inputs, num_targets)
    (sources, targets), (_, T) = edges.pairs, edges.size or formats.check_ids(edges.pairs, None)[0]
    if not compat.is_traced(targets) and compat.is_eager(*tensors_in(inputs)):
        with contextlib.suppress(NotImplementedError):  # the formula takes an autograd.Function
            trace(message, inputs, targets.device)  # refuses what is no function of one edge
    source, target, edge = inputs
    found = message(
        rebuilt(source, (x.index_select(0, sources) for x in tensors_in(source))),
        rebuilt(target, (x.index_select(0, targets) for x in tensors_in(target))),
        rebuilt(edge, (x.clone() for x in tensors_in(edge))),  # which the message may edit
    )
    if reduce == "softmax":
        score, value, shape = _score_and_value(found, Tensor)
        return spec.softmax_formula(score.reshape(shape), value, targets, T)
    messages, reduces, is_one = _paired(found, reduce, Tensor)
    outs = [spec.formula(x, targets, T, how) for x, how in zip(messages, reduces, strict=True)]
    return outs[0] if is_one else tuple(outs)


def _checked_reduce(reduce: Any) -> str | tuple[str, ...]:
    names = reduce if isinstance(reduce, (tuple, list)) else [reduce]
    if isinstance(reduce, str) and reduce == "softmax":
        return reduce
    if not names or not all(isinstance(name, str) and name in _REDUCTIONS for name in names):
        raise ValueError(
            "reduce must be 'sum', 'mean', 'max' or 'min', a tuple of those, or 'softmax' alone, "
            f"got {reduce!r}"
        )
    return _REDUCTIONS[reduce] if isinstance(reduce, str) else tuple(_REDUCTIONS[x] for x in names)


def _checked_rows(inputs: Sequence[Rows]) -> list[list[Tensor]]:
    """The tensors of each side."""
    sides = [tensors_in(rows) for rows in inputs]
    if (first := next((x for tensors in sides for x in tensors), None)) is None:
        raise ValueError("a message needs at least one of source, target and edge")
    for name, tensors in zip(SIDES, sides, strict=True):
        for x in tensors:
            if not isinstance(x, Tensor):
                raise TypeError(
                    f"{name} must be a tensor, a tuple of tensors or None, got {type(x).__name__}"
                )
            if x.is_floating_point() or x.is_complex() or x.layout != torch.strided:
                checks.floating(name, x)
            if x.dim() == 0 or x.shape[0] != tensors[0].shape[0]:
                raise ValueError(
                    f"every tensor in {name} must have a row for each {name}, but their shapes are "
                    f"{[list(x.shape) for x in tensors]}; the message may close over any other"
                )
            checks.same_device(name, x, "another input", first)
    return sides


def _edges(graph: object, inputs: Sequence[Rows], num_targets: int | None) -> Edges:
    sides = _checked_rows(inputs)
    S, T, E = (tensors[0].shape[0] if tensors else None for tensors in sides)
    name = "len(target)" if num_targets is None else "num_targets"
    if num_targets is not None:
        if T not in (None, num_targets := checks.count("num_targets", num_targets)):
            raise ValueError(f"num_targets is {num_targets}, but target has {T} rows")
        formats.check_counts(0, (0, T := num_targets))
    intake.options_of(graph).check_unused("aggregate")
    like, need = tensors_in(inputs)[0], intake.Need(S, T, ("source", name))
    if S is None and T is None:  # the cache would answer with the size of an earlier call
        pairs, _, size, *_ = intake.as_given(like, graph, need)
        need = intake.Need(*size or formats.settled_size(pairs, (S, T)), need.names)
    edges = intake.edges_for(like, graph, need)
    intake.check_unweighted("aggregate", edges, ", and the weights as `edge`")
    if E is not None and edges.pairs.shape[1] != E:
        raise ValueError(f"edge has {E} rows, but the graph has {edges.pairs.shape[1]} edges")
    return edges if edges.weight is None else edges.with_weight(None)


def _checked_message(x: object, kind: type[T]) -> T:
    is_rows = isinstance(x, kind) and len(x.shape) > 0 and getattr(x, "has_edges_first", True)
    if not (isinstance(x, kind) and is_rows):
        got = "a tensor without one" if isinstance(x, kind) else type(x).__name__
        raise ValueError(f"a message must return tensors with a row for each edge, got {got}")
    if x.dtype not in checks.FEATURE_DTYPES:
        raise TypeError(f"a message must return floating-point tensors, got {x.dtype}")
    return x


def _paired(found: object, reduce: Any, kind: type[T]) -> tuple[list[T], list[str], bool]:
    """The messages, a reduction for each, and whether the result is one tensor."""
    are_many = isinstance(found, (tuple, list))
    messages = [_checked_message(x, kind) for x in (found if are_many else [found])]  # type: ignore[attr-defined]
    reduces = [reduce] * len(messages) if isinstance(reduce, str) else list(reduce)
    messages = messages if are_many else messages * len(reduces)
    if len(messages) != len(reduces) or not messages:
        raise ValueError(f"the message returns {len(messages)} tensors, but reduce is {reduce!r}")
    return messages, reduces, isinstance(reduce, str) and not are_many


def _score_and_value(found: object, kind: type[T]) -> tuple[T, T, tuple[int, ...]]:
    """The two, and the shape in which the score broadcasts against the value."""
    if not (isinstance(found, (tuple, list)) and len(found) == 2):
        raise ValueError("with reduce='softmax' the message must return a pair, (score, value)")
    score: T = _checked_message(found[0], kind)
    value: T = _checked_message(found[1], kind)
    rank: int = len(value.shape)
    shape: tuple[int, ...] = (*score.shape, *[1] * rank)
    if any(
        size not in (1, own)
        for size, own in zip(shape, (*value.shape, *[1] * len(shape)), strict=False)
    ):
        raise ValueError(
            "a score's axes must be the value's leading axes, or have size 1, but for one edge the "
            f"score is {list(score.shape[1:])} and the value {list(value.shape[1:])}"
        )
    return score, value, shape[:rank]
