"""Tensors with a row for each edge that are computed only when needed, and recording their ops."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from ...._core import checks, compat
from ..message.nodes import Node, OneOutput, aten, is_view, leaf, results_of
from ..message.one_edge import ROWS, Function, counts_rows, items, mapped, refusal
from ..message.recorder import Recorder, StandIn

ENDS = ("source", "target")  # rows 0 and 1 of the edge_index
FEWEST_EDGES = 32  # an op is tried on fewer rows, and E must not be taken for one of those counts
_SIZED = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_LOOK_UPS = (aten.index_select.default, aten.index.Tensor, aten.embedding.default)
_CHECKING = (
    *(aten.cat.default, aten.stack.default, aten.gather.default, aten.copy_.default),
    *(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default),
    *(aten.masked_fill.Scalar, aten.masked_fill_.Scalar, aten.linalg_cross.default),
)
_CONVERSIONS = (aten._to_copy.default, aten._unsafe_view.default, aten.clone.default)


class Deferred(StandIn):
    """It has the history that the real tensor would have, so any gradient that it gets is right.

    A pass does without that history, and goes straight to the tensors that were gathered.
    """

    capture: Any  # the Capture that it belongs to
    number: int
    base: Deferred | None
    computed: Tensor | None = None  # its values, once they have been needed; then it has no `base`
    was_a_view = False
    was_bypassed = False  # by a pass, before it was computed
    linked: object = None  # the state of `computed` that `node` and the history stand for
    followed: object = None  # a history of someone else's making that `computed` has too

    @classmethod
    def __torch_function__(
        cls,
        function: Function,
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        with compat.without_subclass_functions():
            capture = deferred_in(args, kwargs := kwargs or {})[0].capture
            if all(kind in (Deferred, Tensor) for kind in types):
                return capture.call(function, args, kwargs)
            args, kwargs = capture.values.real_in((args, kwargs), "it meets a tensor subclass")
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        with compat.without_subclass_functions():
            return deferred_in(args, kwargs or {})[0].capture.values.dispatch(
                op, args, kwargs or {}
            )

    def root(self) -> Deferred:
        return self if self.base is None else self.base.root()


def deferred_in(args: Sequence[object], kwargs: dict[str, object]) -> list[Deferred]:
    return [x for x in items((args, [*kwargs.values()])) if isinstance(x, Deferred)]


class WritesValues(ValueError):
    """An op in place cannot be recorded, so all that has read its tensor must be computed first."""


class EdgeRecorder(Recorder[Deferred]):
    """Its stand-ins have the real count of edges, which may equal any other size.

    So an op's arguments are read in several ways. Each comes to the very same call for all E edges,
    and so any under which the op is a function of one edge is right.
    """

    def __init__(self, capture: object, edge_index: Tensor) -> None:
        super().__init__(Deferred, edge_index.shape[1], edge_index.device)
        self._capture = weakref.ref(capture)
        self._leaves = weakref.WeakValueDictionary[tuple[object, ...], Node]()
        self.versions = weakref.WeakKeyDictionary[Node, int]()  # of a leaf's tensor, when read
        self.live = weakref.WeakValueDictionary[int, Deferred]()
        self._numbers = itertools.count()
        self.ends: Node | None = None  # the edge_index
        self.counts: dict[str, int] = {}  # of the nodes at each end that has been gathered from
        self.may_be_replayed = False

    def stand_in(self, node: Node, strides: Sequence[int] | None = None) -> Deferred:
        x = super().stand_in(node, strides)
        x.capture, x.number = self._capture(), next(self._numbers)
        self.live[x.number] = x
        return x

    def all_live(self) -> list[Deferred]:
        """In the order of their making."""
        for x in (found := list(self.live.values())):
            compat.reclaim(x)
        return sorted(found, key=lambda x: x.number)

    def leaf(self, x: Tensor, side: str | None = None) -> Node:
        if not is_plain(x):
            raise ValueError(f"a tensor is a {type(x).__name__}, in {x.dtype} and {x.layout}")
        key = id(x), compat.version_of(x), x.shape, x.requires_grad, side
        # Each gather makes a tensor of its own, which may be edited.
        if side in ENDS or (node := self._leaves.get(key)) is None:
            node = self._leaves[key] = leaf(x, side)
            self.versions[node] = key[1]
        return node

    def node_of(self, x: object) -> Any:
        if not isinstance(x, Deferred):
            return self.leaf(x) if isinstance(x, Tensor) else x
        is_its_values = x.computed is not None and x.node.tensor is x.computed
        return x.node if is_its_values else super().node_of(x)

    def end_of(self, index: Node) -> str | None:
        """The end, if every element of `index` is that row of the edge_index at its own edge."""
        while (parents := index.parents) and parents[0] is not self.ends:
            is_exact = index.op in _CONVERSIONS and index.dtype in checks.INDEX_DTYPES
            if not (is_exact or is_view(index.op) or index.op is aten.repeat.default):
                return None
            index = parents[0]
        if isinstance(index.op, OneOutput) and index.op.op is aten.unbind.int:
            return ENDS[index.op.index]
        return ENDS[index.args[2]] if index.op is aten.select.int else None

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        is_write = op._schema.is_mutable and (
            isinstance(args[0], Deferred) or any(x.tensor is args[0] for x in self.versions)
        )
        try:
            if is_write and isinstance(args[0], Deferred) and args[0].root().computed is not None:
                raise refusal(op, "writes to a tensor from outside")
            if op.namespace != "aten" or any(map(counts_rows, items((args, [*kwargs.values()])))):
                raise ValueError(f"{op} cannot be recorded")
            return super().record(op, args, kwargs)
        except (ValueError, NotImplementedError) as error:
            raise (WritesValues if is_write else ValueError)(*error.args) from None

    def mask(self, like: Node, p: float) -> Node:
        if self.may_be_replayed:  # perhaps on real tensors, for which torch draws the mask
            raise ValueError("dropout inside a checkpoint keeps torch's masks")
        return super().mask(like, p)

    def results_of(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Node]:
        if gathered := self._gathered(op, *args):
            return [gathered]
        given = list(items((args, [*kwargs.values()])))
        is_simple = op in (*_LOOK_UPS, *_CONVERSIONS, aten.repeat.default) or is_view(op)
        is_simple = is_simple or torch.Tag.pointwise in getattr(op, "tags", ())
        if not (is_simple or any(x.form.is_continuous for x in given if _has_rows(x))):
            raise ValueError(f"{op} works on indices")  # a trial on a few integers proves little
        # Many ops leave their checks to a caller, and would overrun memory in a trial.
        checks_sizes = is_simple or op in _CHECKING or getattr(op, "op", None) in _CHECKING
        if not checks_sizes and any(map(self._counts_edges, given)):
            raise ValueError(f"{op} is given the count of edges")
        for reading in self._readings(op, args):
            with contextlib.suppress(ValueError):
                return results_of(op, reading, kwargs)
        return results_of(op, args, kwargs)

    def _counts_edges(self, x: object) -> bool:
        sizes = () if _has_rows(x) else x.shape if isinstance(x, Node) else [x]
        return any(type(size) is int and size > 0 and size % self.rows == 0 for size in sizes)

    def _readings(self, op: Function, args: Sequence[Any]) -> Iterator[Sequence[object]]:
        """The arguments, with E taken for the count of edges where it stands."""

        def by_edge(x: object) -> object:
            if not (isinstance(x, Node) and not x.sides and x.shape[:1] == (self.rows,)):
                return x
            return x if x.tensor is None else self.leaf(x.tensor, "edge")

        if op in _SIZED:
            x, sizes, *rest = args
            for axis, size in enumerate(sizes):
                if size > 0 and size % self.rows == 0:
                    yield x, (*sizes[:axis], size // self.rows * ROWS, *sizes[axis + 1 :]), *rest
        elif op not in _LOOK_UPS and (reading := mapped(by_edge, args)) != tuple(args):
            yield reading

    def _gathered(self, op: Function, table: object = None, *rest: Any) -> Node | None:
        """The leaf for a node tensor's rows at one end of each edge."""
        if not (isinstance(table, Node) and table.tensor is not None and not table.sides):
            return None
        index, axes = None, len(table.shape)
        shape: tuple[int, ...] = (ROWS,)
        if op is aten.index_select.default and rest[0] in (0, -axes):
            index = rest[1]
        elif op is aten.index.Tensor and len(rest[0]) == 1:
            index = rest[0][0]
        elif op is aten.embedding.default and rest[1:] in ((), (-1,)):
            index = rest[0]
        elif op is aten.gather.default and rest[0] in (0, -axes) and len(rest) == 2:
            index, shape = rest[1], (ROWS, *table.shape[1:])
        end = self.end_of(index) if axes and index is not None and index.shape == shape else None
        if end is None:
            return None
        self.counts[end] = table.shape[0]
        return self.leaf(table.tensor, end)


def _has_rows(x: object) -> TypeGuard[Node]:
    return isinstance(x, Node) and x.form.outer is not None


def is_plain(x: Tensor) -> bool:
    """Whether a pass can read x."""
    is_dense = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    is_whole = not (x.is_floating_point() or x.is_complex() or x.is_quantized)
    return is_dense and not x.is_nested and (is_whole or x.dtype in checks.FEATURE_DTYPES)
