"""Computing what has been recorded: for all edges at once, or in a pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from ...._core import backends, checks, compat, outcomes
from ...._graph import intake
from ...._graph.structure import Edges
from ..message.nodes import EDGE_IDS, Node, aten, evaluate, in_order, is_view
from ..plain import Chunk
from ..reductions import Reducer
from .deferred import ENDS, EdgeRecorder, is_plain

_TURNED = {"source": "target", "target": "source"}
_NARROWER = 4  # a value this much narrower than its makings, such as a score, is worth a pass
_MOST_HEADS = 8  # so many numbers for each edge are not counted as features
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


class Unfit(Exception):
    """No pass can do this work."""


class Evaluation:
    def __init__(self, recorder: EdgeRecorder, edge_index: Tensor, owner: object) -> None:
        self._recorder, self._edge_index, self._owner = recorder, edge_index, owner
        # Autograd may hold a capture, which therefore holds no Node: no collector sees that cycle.
        self._chunked = WeakSet[Node]()  # what passes in chunks have computed
        self.bypassed = WeakSet[Node]()  # what the gradient of a pass does not go through
        self._in_peaks = WeakSet[Node]()  # what the maxima and minima of passes were made from
        self._last_loss = "nothing is scattered by an end of the edges"
        self._version = compat.version_of(edge_index)
        self._edges: dict[tuple[int, int, bool], Edges] = {}
        self._computed = WeakKeyDictionary[Node, Node]()  # each to the leaf that has its values
        self._hooks = compat.saved_tensors_hooks()

    def is_in_a_new_region(self) -> bool:
        """Whether a checkpoint has been entered since the recording began."""
        return compat.saved_tensors_hooks() != self._hooks

    def keep(self, node: Node, values: Tensor) -> None:
        """From now on all that was made from `node` is made from `values`."""
        if node.has_edges_first and is_plain(values):
            same = [node, *(old for old, new in self._computed.items() if new is node)]
            self._computed.update(dict.fromkeys(same, self._recorder.leaf(values, "edge")))

    def round_as_in_peaks(self, nodes: list[Node]) -> None:
        """A winner must equal its peak, so it gets the very values that the pass compared."""
        new = in_order(nodes, self._in_peaks | self._computed.keys())
        for node in dict.fromkeys([*nodes, *(parent for x in new for parent in x.parents)]):
            is_open = node in self._in_peaks and node not in self._computed
            if is_open and _can_be_stored(node) and _has_arithmetic(node):
                with self._as_recorded():
                    self.keep(node, self._each(self._current([node])[node]))

    def makings_of(self, node: Node) -> set[Node]:
        """What `at_once` would compute on its way."""
        is_a_pass = _is_narrow(self._current([node])[node])
        if not is_a_pass:
            self.round_as_in_peaks([node])
        is_known = is_a_pass or node in self._computed
        return set() if is_known else set(in_order(node.parents, self._computed))

    def at_once(self, node: Node, why: str = "") -> Tensor:
        """The values of `node` for all edges, under autograd."""
        recorded, node = node, self._current([node])[node]
        with self._as_recorded():
            if _is_narrow(node):
                with contextlib.suppress(Unfit):
                    out = self._each(node)
                    self._bypass(recorded.parents if recorded.needs_grad else [])
                    return out
            gathered = {x: x.tensor for x in in_order([node]) if x.op is None and x.side in ENDS}
            values = Chunk.of_all(self._edge_index).gather(gathered)  # type: ignore[arg-type]
            (out,) = evaluate([node], values, self._recorder.rows)
        if why and _widest(node) > _MOST_HEADS:
            outcomes.note(outcomes.AS_IT_WAS, why)
        self._last_loss = why or self._last_loss
        return out

    @contextlib.contextmanager
    def pass_over(
        self, nodes: list[Node], end: str, count: int, how: str
    ) -> Iterator[tuple[Reducer, list[Node]]]:
        """What reduces the messages over the edges of each of `count` nodes at that end."""
        self._keep_what_passes_share(nodes, how)
        current = self._current(nodes)
        messages = [current[x] for x in nodes]
        if how in ("sum", "mean") and messages[0].op is None and messages[0].side == "edge":
            raise Unfit("")  # torch adds up what has been stored as quickly, and saves nothing
        reducer, messages = self._reducer(messages, end, count)
        with torch.autocast(self._edge_index.device.type, enabled=False):  # its casts are recorded
            yield reducer, messages
        self._bypass(nodes)
        if how in ("max", "min"):
            self._in_peaks.update(in_order(nodes, self._computed))
        if reducer.has_run_in_chunks:
            self._chunked.update(in_order(nodes, self._computed))

    def _bypass(self, nodes: list[Node]) -> None:
        self.bypassed.update(in_order([x for x in nodes if x.needs_grad], self._computed))

    def report(self) -> None:
        if not self._edges:
            outcomes.note(outcomes.AS_IT_WAS, self._last_loss)

    def _keep_what_passes_share(self, nodes: list[Node], how: str) -> None:
        """A softmax needs its scores in three passes, and chunks are too slow to repeat often."""
        score = nodes[0].args[0] if nodes[0].op is aten.detach.default else nodes[0]
        is_score = how == "max" and score.width <= _MOST_HEADS
        shared = [score] if is_score and _is_narrow(self._current([score])[score]) else []
        new = in_order(nodes, self._chunked)
        again = [x for x in (*nodes, *(y for x in new for y in x.parents)) if x in self._chunked]
        for node in dict.fromkeys([*shared, *filter(_is_costly, again)]):
            if node not in self._computed and _can_be_stored(node):
                with self._as_recorded():
                    self.keep(node, self._each(self._current([node])[node]))

    def _each(self, node: Node) -> Tensor:
        reducer, (message,) = self._reducer([node], "target", None)
        return reducer.each(message)

    def largest_id(self, end: str) -> int:
        return int(self._edge_index[ENDS.index(end)].max())

    @contextlib.contextmanager
    def _as_recorded(self) -> Iterator[None]:
        """Casts and detaches are in the recording, and a later checkpoint must not count it."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast(self._edge_index.device.type, enabled=False))
            stack.enter_context(torch.enable_grad())
            if self.is_in_a_new_region():
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
                )
            yield

    def _current(self, nodes: list[Node]) -> dict[Node, Node]:
        """What to compute for the nodes and for each of their makings, given what has been kept."""
        current = dict(self._computed)
        for x in (order := in_order(nodes, self._computed)):
            current[x] = x.with_parents(current.__getitem__)
        needed = {*nodes, *order, *(parent for x in order for parent in x.parents)}
        current = {old: new for old, new in current.items() if old in needed}
        versions = [(x.tensor, self._recorder.versions.get(x)) for x in current.values()]
        if any(x.side in ENDS for x in current.values()):
            versions.append((self._edge_index, self._version))
        for tensor, version in versions:
            if tensor is not None and version not in (None, compat.version_of(tensor)):
                raise RuntimeError(
                    f"a tensor of shape {list(tensor.shape)} was changed in place after a message "
                    "had read it, and before graphfuse had computed that message; change a copy"
                )
        return current

    def _reducer(
        self, messages: list[Node], end: str, count: int | None
    ) -> tuple[Reducer, list[Node]]:
        """A pass reduces by target, so for the other end the edges are turned round."""
        gathered = [x for x in in_order(messages) if x.tensor is not None and x.side in ENDS]
        counts = {}
        for side in ENDS:
            rows = {len(x.tensor) for x in gathered if x.side == side}  # type: ignore[arg-type]
            stated = count if side == end else None
            counts[side] = stated or min(rows, default=0) or self._likely_count(side)
            if stated == 0 or (rows - {counts[side]} and self.largest_id(side) >= min(rows)):
                raise Unfit("an id is out of range")
        S, T = counts[_TURNED[end]], counts[end]
        messages, is_turned = _fitted(messages, counts, end == "source"), end == "source"
        if (key := (S, T, is_turned)) not in self._edges:
            try:
                self._edges[key] = intake.laid_out(self._owner, self._edge_index, (S, T), is_turned)
            except ValueError as error:  # torch's own ops will say what they say of such ids
                raise Unfit(str(error)) from None
        return Reducer(backends.name_for(self._edge_index.device), self._edges[key]), messages

    def _likely_count(self, end: str) -> int:
        """Of the nodes at an end that this pass does not read. Other passes share its layout."""
        counts = self._recorder.counts
        return counts.get(end) or max(self.largest_id(end) + 1, 0, *counts.values())


def _widest(node: Node) -> int:
    """Of the floating-point values that computing it would store for each edge."""
    made = (x for x in in_order([node]) if x.sides and x.form.is_continuous and not is_view(x.op))
    return max((x.width for x in made if x.op is not None or x.side in ENDS), default=0)


def _has_arithmetic(node: Node) -> bool:
    return any(x.op is not None and x.sides and not is_view(x.op) for x in in_order([node]))


def _can_be_stored(node: Node) -> bool:
    return node.has_edges_first and node.dtype in checks.FEATURE_DTYPES and node.width > 0


def _is_narrow(node: Node) -> bool:
    return _can_be_stored(node) and _widest(node) >= _NARROWER * node.width


def _is_costly(node: Node) -> bool:
    """Whether it has a matrix product that cannot simply move to the nodes."""
    return any(x.op in _PRODUCTS and x.side not in ENDS and x.sides for x in in_order([node]))


def _fitted(nodes: list[Node], counts: dict[str, int], is_turned: bool) -> list[Node]:
    """With so many rows at each end. A scatter that is given no size stops at the largest id."""
    new = {EDGE_IDS: EDGE_IDS}
    for node in in_order(nodes, [EDGE_IDS]):
        x = node.with_parents(new.__getitem__)
        if x.tensor is not None and x.side in ENDS and (more := counts[x.side] - len(x.tensor)):
            padding = [0, 0] * (x.tensor.dim() - 1) + [0, more]
            x = replace(x, tensor=torch.nn.functional.pad(x.tensor, padding))
        if is_turned and x.op is None and x.side in ENDS:
            x = replace(x, sides=frozenset([_TURNED[x.side]]))
        new[node] = x
    return [new[node] for node in nodes]
