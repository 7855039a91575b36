"""Keeping each deferred tensor true to the real one that it stands for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...._core import compat
from ..message.nodes import Node, aten, call
from ..message.one_edge import at, mapped
from .deferred import Deferred, EdgeRecorder, deferred_in, is_plain
from .evaluation import Evaluation

T = TypeVar("T")
Dispatch = Callable[[Any, Sequence[Any], dict[str, Any]], object]
_KEEPS = "the layer keeps a value for each edge"
_UNSEEN = object()  # as `followed`: the history has ops that were not recorded


class _WithHistoryOf(torch.autograd.Function):
    """The values, whose gradient goes to the deferred tensor. The list hides them from autograd."""

    @staticmethod
    def forward(ctx: object, x: Deferred, values: list[Tensor]) -> Tensor:
        return values[0].clone()

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Values:
    def __init__(self, recorder: EdgeRecorder, evaluation: Evaluation) -> None:
        self._recorder, self._evaluation = recorder, evaluation
        self._on_dispatch: Dispatch | None = None

    def deferred(self, x: Any) -> Any:
        """A stand-in for a tensor that has a row for each edge, so that its ops are recorded."""
        if isinstance(x, Deferred) and x.was_bypassed:  # an earlier layer has given it out
            with compat.without_subclass_functions():
                x = self.real_in(x, "")
        is_rows = isinstance(x, Tensor) and x.shape[:1] == (self._recorder.rows,)
        if not (is_rows and is_plain(x) and x.device == self._recorder.device):
            return x
        with compat.without_subclass_functions(), torch.inference_mode(False):
            out = self._recorder.stand_in(self._recorder.leaf(x, "edge"), x.stride())
            out.computed = x
            self.catch_up(out)
        return out

    def real_in(self, value: T, why: str) -> T:
        """`value`, with real tensors in place of deferred ones. `why` is for the summary."""
        return compat.map_leaves(
            lambda x: x.capture.values._real(x, why) if isinstance(x, Deferred) else x, value
        )

    def given_out(self, value: T, why: str) -> T:
        """As `real_in`, for the layer's caller. A tensor stays deferred if it has a `grad` to show,
        or if a pass has bypassed it, so that it can refuse to tell only part of its gradient.
        """

        def given(x: Deferred) -> Tensor:
            real = x.capture.values._real(x, why)
            return x if real.retains_grad or x.was_bypassed else real

        return compat.map_leaves(lambda x: given(x) if isinstance(x, Deferred) else x, value)

    def compute_all(self, why: str) -> None:
        for x in self._recorder.all_live():
            self._real(x, why)

    @contextlib.contextmanager
    def writing(self, target: object, why: str) -> Iterator[None]:
        """For an edit that is not recorded. Real tensors take it, and pass it on as torch does."""
        self.compute_all(why)
        if (
            isinstance(target, Deferred)
            and target.capture.values is self
            and target.computed is None
        ):
            self._settle(target, self._real(target, why))
        yield
        for x in self._recorder.all_live():
            self.catch_up(x)

    def with_what_it_keeps(self, function: Callable[[], T]) -> T:
        """Computes what the function makes and puts aside, so that passes go through it."""
        before, out = set(self._recorder.live), function()
        with compat.without_subclass_functions():
            returned = {x.root().number for x in deferred_in([out], {})} - before
            if isinstance(out, Deferred) and out.number in returned and self._is_pending(out):
                # Only letting go of the result shows whether the function has kept that too.
                number, out = out.number, self._double_of(out)
                out = self._recorder.live.get(number, out)
                returned = {out.number} - {number}
            made = (x for x in self._recorder.all_live() if x.number not in before)
            self._hand_over([x for x in made if x.root().number not in returned], _KEEPS)
        return out

    def _is_pending(self, x: Deferred) -> bool:
        self.catch_up(x)
        return x.requires_grad and x.computed is None

    def _double_of(self, x: Deferred) -> Any:
        """Another stand-in for the same values, with a history that leads to that of x."""
        node, strides = self._recorder.node_of(x), x.stride()
        doubling = self._dispatching_to(lambda *_: self._recorder.stand_in(node, strides))
        with doubling, compat.without_dispatch_modes(), torch.enable_grad():
            return x.clone()

    def watch(self, x: Deferred, why: str) -> None:
        """For a hook on x. An autograd.Function must now reach x's values, as all else does."""
        number = x.number
        self.check_gradient_passes(x, why)
        if x.was_a_view:  # which has its base's history
            self._hand_over([x], why)
        self.compute_all(why)
        for y in self._recorder.all_live():
            if y.number >= number and y.computed is not None:
                y.linked = None
                self.catch_up(y)

    def check_gradient_passes(self, x: Deferred, why: str) -> None:
        self._real(x, why)
        if x.was_bypassed:
            raise RuntimeError(
                "graphfuse has already used this per-edge tensor without computing it, and so it "
                "would get only part of its gradient; call retain_grad() on it before its first use"
            )

    def release(self) -> None:
        self._hand_over(self._recorder.all_live(), _KEEPS)

    def _hand_over(self, held: list[Deferred], why: str) -> None:
        """Each becomes a plain tensor, unless autograd holds it too, or `given_out` would not."""
        reals, live = [self._real(x, why) for x in held], self._recorder.live
        while held:
            x, real = held.pop(), reals.pop()  # a view goes before its base, which it holds
            node, number = x.node, x.number
            if self.given_out(x, why) is x:
                continue
            del live[number]  # torch swaps no tensor that has a weak reference
            try:
                with torch.enable_grad():
                    torch.utils.swap_tensors(x, real.view_as(real))
            except RuntimeError:
                live[number] = x
            else:
                self._evaluation.keep(node, x)

    def is_recordable(self, x: Deferred) -> bool:
        self.catch_up(x)
        if (real := (root := x.root()).computed) is None:
            return True
        return root.node.tensor is real and _outside_of(root) == _outside_of(real)

    def has_foreign_history(self, x: Deferred) -> bool:
        """Whether x comes from an autograd.Function, through which its gradient will then pass."""
        self.catch_up(x)
        return x.followed is not None and x.followed is x.grad_fn

    def catch_up(self, x: Deferred) -> None:
        """With what was done to x, or to its values, out of the recording's sight."""
        if x.base is not None:
            self.catch_up(x.base)
        history = None
        # Autograd tells no history of a view that it does not track, once that has been edited.
        with contextlib.suppress(RuntimeError):
            history = None if x.is_tracked_view else x.grad_fn
        is_a_functions = isinstance(history, BackwardCFunction) and history is not x.followed
        if is_a_functions or x.followed is _UNSEEN:
            values = self._bare(x)
            with torch.enable_grad():
                self._give(x, _WithHistoryOf.apply(x, [values]))
            x.base, x.followed = None, history
        elif x.computed is not None and x.linked != _state_of(x.computed):
            # A copy that is never made gives x the history of its values. A view has its base's.
            if not x.was_a_view:
                skipping = self._dispatching_to(lambda op, args, kwargs: args[0])
                with skipping, compat.without_dispatch_modes(), torch.enable_grad():
                    x.copy_(x.computed)
            self._give(x, x.computed)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """In inference mode composite ops would arrive whole. A history saves Nodes."""

        def pack(x: Tensor) -> Node | Tensor:
            return self._recorder.node_of(x) if isinstance(x, Deferred) else x.detach()

        def unpack(saved: Node | Tensor) -> Tensor:
            return self._evaluated(saved) if isinstance(saved, Node) else saved

        is_tracked = torch.is_grad_enabled()
        self._recorder.may_be_replayed = compat.may_be_replayed()
        with (
            self._dispatching_to(self._recorder.record),
            compat.without_dispatch_modes(),  # which would count ops that are never run
            torch.inference_mode(False),
            torch.set_grad_enabled(is_tracked),
            torch.autograd.graph.saved_tensors_hooks(pack, unpack),
        ):
            yield

    def dispatch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        """Outside a recording, the caller is TorchScript or autograd, and the op gets values."""
        if self._on_dispatch is not None:
            return self._on_dispatch(op, args, kwargs)
        real_args, real_kwargs = compat.map_leaves(
            lambda x: x.capture.values._bare(x) if isinstance(x, Deferred) else x, (args, kwargs)
        )
        if not (op._schema.is_mutable and isinstance(written := args[0], Deferred)):
            return op(*real_args, **real_kwargs)
        if written.root().computed is not None:
            raise NotImplementedError(
                f"TorchScript cannot apply {op} to an input of an accelerated layer; use a copy"
            )
        out = op(real_args[0].clone(), *real_args[1:], **real_kwargs)
        written.root().followed = _UNSEEN
        return self._recorder.write(written, self._recorder.leaf(out, "edge"))

    @contextlib.contextmanager
    def _dispatching_to(self, function: Dispatch) -> Iterator[None]:
        before, self._on_dispatch = self._on_dispatch, function
        try:
            yield
        finally:
            self._on_dispatch = before

    def _real(self, x: Deferred, why: str) -> Tensor:
        self.catch_up(x)
        if x.base is not None:
            base = self._real(x.base, why)  # which may settle x too
            if x.computed is None and not x.is_floating_point():  # ids must stay known as ends
                return self._as_view(x, base)
            if x.computed is None:
                self._settle(x, self._as_view(x, base))
        elif x.computed is None:
            # Those that are needed on the way go first, so that the gradient passes through them.
            makings = self._evaluation.makings_of(node := self._recorder.node_of(x))
            for y in self._recorder.all_live():
                if y.computed is None and self._recorder.node_of(y) in makings:
                    self._real(y, why)
            self._settle(x, self._evaluation.at_once(node, why).contiguous())
        assert x.computed is not None
        return x.computed

    def _settle(self, x: Deferred, real: Tensor, node: Node | None = None) -> None:
        """From now on x is `real`, for its views too, and for all that was made from `node`."""
        live, node_of = self._recorder.all_live(), self._recorder.node_of
        self._evaluation.keep(node := node or node_of(x), real)
        x.was_bypassed = real.requires_grad and node in self._evaluation.bypassed
        for y in (views := [y for y in live if y.base is x and y.is_floating_point()]):
            self.catch_up(y)
        pairs = [(y, node_of(y)) for y in views if y.computed is None]
        x.was_a_view, x.base = x.base is not None, None
        self._give(x, real)
        for y, node in pairs:
            self._settle(y, self._as_view(y, real), node)

    def _bare(self, x: Deferred) -> Tensor:
        """The values without their history. They are not kept."""
        if x.root().computed is None:
            return self._evaluated(self._recorder.node_of(x))
        return (self._as_view(x, self._bare(x.base)) if x.computed is None else x.computed).detach()  # type: ignore[arg-type]

    def _evaluated(self, node: Node) -> Tensor:
        node = call(aten.detach.default, node) if node.needs_grad else node
        return self._evaluation.at_once(node)

    def _as_view(self, x: Deferred, base: Tensor) -> Tensor:
        view, rows = x.node, self._recorder.rows
        args, kwargs = mapped(lambda size: at(size, rows), (view.args[1:], view.kwargs))
        assert view.op is not None
        with torch.set_grad_enabled(x.is_tracked_view):
            return view.op(base, *args, **dict(kwargs))

    def _give(self, x: Deferred, real: Tensor) -> None:
        x.computed, x.linked = real, _state_of(real)
        if x.node.has_edges_first and is_plain(real):
            x.node = self._recorder.leaf(real, "edge")


def _outside_of(x: Tensor) -> tuple[object, ...]:
    """What an op in place can change in a real tensor, but not in its stand-in."""
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return x.shape, strides, x.requires_grad


def _state_of(x: Tensor) -> tuple[object, ...]:
    return compat.version_of(x), *_outside_of(x)
