"""The one way from an op's arguments to its kernels, through autograd and torch.library."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import backends, checks, compat, library
from .._core.library import Outputs
from .._graph import cache, formats, snapshots
from .._graph.structure import Adjacency, Bounds, Layout, Structure


class Binding:
    """What an op derives from its arguments, such as its kernels and the graph's layout.

    Backward gets forward's. A binding that `spans_ranks` holds what no schema can carry.
    """

    spans_ranks = False


A = TypeVar("A", bound=NamedTuple)
B = TypeVar("B", bound=Binding)
Gradients = Mapping[str, Tensor | None]  # by the name of the input


class Backward(NamedTuple):
    """What a backward pass gets beside forward's arguments."""

    grads: Outputs  # of the differentiable outputs; the first is never None
    kept: Outputs  # what `Op.kept` chose. A program that was traced without gradients keeps none.
    wanted: Sequence[str]  # the inputs that need a gradient

    @property
    def grad(self) -> Tensor:
        return self.grads[0]  # type: ignore[return-value]


class Op(Generic[A, B]):
    """A subclass declares one op. Its instance is called on a named tuple of arguments.

    An eager call runs `forward(bind(...))` directly, because the dispatcher would add a third to
    the time of a small call. Any other call goes through the op graphfuse::name, and its backward
    through graphfuse::name_backward. No kernel runs if the first argument is empty.
    """

    name: str
    signature: type[A]  # its first field is a tensor, and one is the `backend`
    inputs: tuple[str, ...] = ("x",)  # the differentiable arguments
    num_outputs = 1
    num_differentiable = 1  # the first outputs
    num_kept = 0
    tags: Sequence[torch.Tag] = ()

    def bind(self, args: A, layout: Layout) -> B:
        """`layout` is what an eager caller has of the graph."""
        return Binding()  # type: ignore[return-value]

    def check(self, args: A) -> None:
        """For traced and exported programs, which call the op on whatever they are given."""

    def fake(self, args: A) -> Outputs:
        """Empty outputs. By default there is one, like the first argument."""
        return (args[0].new_empty(args[0].shape),)

    def forward(self, bound: B, args: A) -> Outputs:
        raise NotImplementedError

    def backward(self, bound: B, args: A, given: Backward) -> Gradients:
        raise NotImplementedError

    def formula(self, args: A) -> Outputs:
        """The differentiable outputs in plain PyTorch, for second derivatives."""
        raise NotImplementedError

    def kept(self, outputs: Outputs) -> Outputs:
        """The outputs that `backward` needs."""
        return outputs[self.num_outputs - self.num_kept :]

    def linear_inputs(self, args: A, wanted: Sequence[str], bound: B | None) -> Sequence[str]:
        """The inputs that the op is linear in, if they are all that it needs gradients in.

        They are not saved, so `backward` may read only their shapes. Second derivatives then stay
        on the kernels.
        """
        return ()

    def tangent(self, args: A, kept: Outputs) -> A:
        """Arguments for which the op is the linear map that `backward` transposes."""
        return args

    def hold(self, args: A) -> Structure | None:
        """The layout that a call without a binding must keep alive for backward."""
        return None

    def __init__(self) -> None:
        self._register()
        self._gradient = _Gradient(self)
        self._run_backward = compat.on_one_thread_if_forked(self.backward)

    def __call__(self, args: A, layout: Layout = None, bound: B | None = None) -> Sequence[Any]:
        """The outputs. One that was not wanted is None, or an empty tensor."""
        if bound is not None and bound.spans_ranks:
            _refuse_other_modes(args)
            if torch.jit.is_tracing() or compat.is_exporting_onnx():
                raise RuntimeError("a trace cannot record a ShardedGraph or a process_group")
        elif torch.compiler.is_compiling() or compat.needs_dispatcher(*self._tensors_of(args)):
            return self._dispatch(args)
        return self._track(args, layout, bound, False)

    def _register(self) -> None:
        kinds = map(library.schema_type, self.signature.__annotations__.values())
        self._tensors = [i for i, kind in enumerate(kinds) if kind.startswith("Tensor")]
        self._tensors_of = _getter(self._tensors)
        self._inputs_of = _getter([self.signature._fields.index(name) for name in self.inputs])
        self._overload = library.define(
            self.name,
            self.signature,
            self.num_outputs,
            self.tags,
            run=self._run_checked,
            track=self._track_dispatched,
            fake=self.fake,
        )
        name = f"Graphfuse_{self.name}"
        self._apply = compat.autograd_function(name, self._run_and_save, self._differentiate)

    def _dispatch(self, args: A) -> Outputs:
        outputs = self._overload(*args, revision=library.REVISION)
        return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)

    def _run_checked(self, args: A) -> Outputs:
        hint = " (an exported program keeps the back end that it was exported with)"
        backends.require(args[args._fields.index("backend")], args[0].device, hint)
        self.check(args)
        return self._run(args, None, None, False)[1]

    def _track_dispatched(self, args: A) -> Outputs:
        _refuse_other_modes(args)
        return self._track(args, None, None, True)

    def _track(self, args: A, layout: Layout, bound: B | None, dispatches: bool) -> Outputs:
        """Runs the op under autograd. If it `dispatches`, the dispatcher calls the kernels."""
        inputs = self._inputs_of(args)
        for x in inputs if torch.is_grad_enabled() else ():
            if x is not None and x.requires_grad:
                extra: list[Tensor | None] = []
                return *self._apply((args, layout, bound, dispatches), extra, *inputs), *extra
        return self._run(args, layout, bound, dispatches)[1]

    @compat.on_one_thread_if_forked
    def _run(
        self, args: A, layout: Layout, bound: B | None, dispatches: bool
    ) -> tuple[B | None, Outputs]:
        if dispatches:
            with compat.below_autograd():
                return None, self._dispatch(args)
        if args[0].numel() == 0:
            return None, self._zeros(args)
        bound = bound or self.bind(args, layout)
        return bound, self.forward(bound, args)

    def _zeros(self, args: A) -> Outputs:
        return tuple(None if x is None else x.zero_() for x in self.fake(args))

    def _run_and_save(
        self,
        ctx: Any,
        call: tuple[A, Layout, B | None, bool],
        extra: list[Tensor | None],
        *_: object,
    ) -> Outputs:
        args, layout, bound, dispatches = call
        bound, outputs = self._run(args, layout, bound, dispatches)
        ctx.set_materialize_grads(False)
        ctx.bound, ctx.held = bound, None if bound else self.hold(args)
        ctx.wanted = wanted = list(compress(self.inputs, ctx.needs_input_grad[2:]))
        # Tensors go through autograd, so that its hooks and its check of edits in place see them.
        others, unsaved = list(args), {}
        for name in self.linear_inputs(args, wanted, bound):
            if (x := getattr(args, name)) is not None:
                i = args._fields.index(name)
                others[i], unsaved[i] = None, x.shape
        kept = map(library.unless_absent, self.kept(outputs)) if dispatches else self.kept(outputs)
        ctx.save_for_backward(*self._tensors_of(others), *kept)
        for i in self._tensors:
            others[i] = None
        ctx.others, ctx.unsaved = others, unsaved
        # These outputs bypass autograd, because it adds overhead for each one that it sees.
        extra += outputs[self.num_differentiable :]
        return outputs[: self.num_differentiable]

    def _differentiate(self, ctx: Any, *grads: Tensor | None) -> Outputs:
        if torch.is_grad_enabled() and ctx.bound and ctx.bound.spans_ranks:
            raise RuntimeError(
                "second derivatives (create_graph=True) are not supported with a ShardedGraph or "
                "a process_group"
            )
        found: Gradients = {}
        for grad in grads:
            if grad is not None:
                args, kept = self._restored(ctx, grad)
                given = Backward(grads, kept, ctx.wanted)
                found = self._gradients(ctx.bound, args, given, is_linear=bool(ctx.unsaved))
                break
        if not compat.is_graph_retained():
            ctx.bound = ctx.held = None  # otherwise a loss that is kept would keep the layout
        return None, None, *map(found.get, self.inputs)

    def _restored(self, ctx: Any, grad: Tensor) -> tuple[A, Outputs]:
        """Forward's arguments, with a tensor of the right shape for each that was not saved."""
        values, saved = ctx.others.copy(), ctx.saved_tensors
        for i, x in zip(self._tensors, saved, strict=False):
            values[i] = x
        for i, shape in ctx.unsaved.items():
            fits = ctx.bound is not None and grad.shape == shape
            values[i] = grad if fits else grad.new_empty(()).expand(shape)
        if ctx.held is not None:  # saved-tensor hooks may return a copy, which has no layout
            values[self.signature._fields.index("edges")] = ctx.held.edges
        return self.signature._make(values), saved[len(self._tensors) :]

    def _gradients(self, bound: B | None, args: A, given: Backward, is_linear: bool) -> Gradients:
        (grad, *others), kept, wanted = given
        if (is_tracked := torch.is_grad_enabled()) and not is_linear:
            return self._through_formula(args, given)
        if grad is None:
            grad = self._zeros(args)[0]
        elif bound and not is_tracked and grad.numel() and compat.is_eager(grad, *others):
            return self._run_backward(bound, args, given)
        flat = self._gradient.signature._make((grad, *others, *kept, *args, wanted))
        found = zip(self.inputs, self._gradient(flat, None, bound), strict=True)
        return {name: gradient for name, gradient in found if name in wanted}

    def _through_formula(self, args: A, given: Backward) -> Gradients:
        # Views keep the partial derivatives apart when one input was computed from another.
        views = {name: (x := getattr(args, name)).view_as(x) for name in given.wanted}
        pairs = zip(self.formula(args._replace(**views)), given.grads, strict=True)
        used = [
            (y, grad) for y, grad in pairs if y is not None and y.requires_grad and grad is not None
        ]
        if not used:
            return {}
        outputs, grads = zip(*used, strict=True)
        found = torch.autograd.grad(
            outputs, [*views.values()], grads, create_graph=True, allow_unused=True
        )
        return dict(zip(views, found, strict=True))


class _Gradient(Op[NamedTuple, B], Generic[A, B]):
    """The op that runs another's `backward`. Its arguments are a `Backward` and that op's own."""

    def __init__(self, of: Op[A, B]) -> None:
        self._of, self.name, self.tags = of, f"{of.name}_backward", of.tags
        self._start = of.num_differentiable + of.num_kept
        given = {f"given_{i}": Tensor | None for i in range(1, self._start)}
        fields = {"grad": Tensor, **given, **of.signature.__annotations__, "wanted": Sequence[str]}
        self.signature = NamedTuple("Arguments", fields.items())  # type: ignore[misc, assignment]
        self.inputs, self.num_kept = ("grad", *of.inputs), 0
        self.num_outputs = self.num_differentiable = len(of.inputs)
        self._register()

    def _split(self, flat: NamedTuple) -> tuple[A, Backward]:
        num_grads = self._of.num_differentiable
        grads, kept = flat[:num_grads], flat[num_grads : self._start]
        return self._of.signature._make(flat[self._start : -1]), Backward(grads, kept, flat[-1])

    def bind(self, flat: NamedTuple, layout: Layout) -> B:
        return self._of.bind(self._split(flat)[0], layout)

    def fake(self, flat: NamedTuple) -> Outputs:
        args, given = self._split(flat)
        like = [getattr(args, name) if name in given.wanted else None for name in self._of.inputs]
        return tuple(None if x is None else x.new_empty(x.shape) for x in like)

    def forward(self, bound: B, flat: NamedTuple) -> Outputs:
        args, given = self._split(flat)
        found = self._of.backward(bound, args, given)
        return tuple([found.get(x) if x in given.wanted else None for x in self._of.inputs])

    def linear_inputs(
        self, flat: NamedTuple, wanted: Sequence[str], bound: B | None
    ) -> Sequence[str]:
        return ("grad",)

    def _gradients(
        self, bound: B | None, flat: NamedTuple, given: Backward, is_linear: bool
    ) -> Gradients:
        """The transpose of a linear map's transpose is the map itself."""
        args, first = self._split(flat)
        if not (names := self._of.linear_inputs(args, first.wanted, bound)):
            raise RuntimeError(f"graphfuse::{self.name} is differentiable only where it is linear")
        grads = dict(zip(self._of.inputs, given.grads, strict=True))
        tangents = {
            name: grads[name]
            if name in first.wanted and grads[name] is not None
            else torch.zeros_like(x)
            for name in names
            if (x := getattr(args, name)) is not None
        }
        linear = self._of.tangent(args._replace(**tangents), first.kept)
        return {"grad": self._of(linear, None, bound)[0]}


class GraphOp(Op[A, B]):
    """An op whose arguments have `edges`, and perhaps their `weight`."""

    # Inductor's CUDA graphs copy an op's inputs. Only a wait for the device could then tell which
    # graph a copy of the edges belongs to.
    tags = compat.NOT_CAPTURABLE

    def size(self, args: A) -> Bounds:
        raise NotImplementedError

    def adjacency(self, args: A, layout: Layout) -> Adjacency:
        if isinstance(layout, Adjacency):
            return layout
        edges, weight = getattr(args, "edges"), getattr(args, "weight", None)  # noqa: B009
        return cache.adjacency_of(edges, weight, self.size(args), layout)

    def check_graph(
        self, x: Tensor, edges: Tensor, weight: Tensor | None = None, heads: int | None = None
    ) -> None:
        checks.same_device("the graph", checks.edge_index(edges), "the feature tensor", x)
        if weight is not None:
            formats.check_weight_form(weight, edges, heads)

    def hold(self, args: A) -> Structure | None:
        edges = args[args._fields.index("edges")]
        return snapshots.structure_of(edges, self.size(args)) if type(edges) is Tensor else None


def _getter(positions: list[int]) -> Callable[[Sequence[Any]], Sequence[Tensor | None]]:
    """With a single position, `itemgetter` would not return a sequence."""
    first, *others = positions
    return itemgetter(*positions) if others else itemgetter(slice(first, first + 1))


def _refuse_other_modes(args: NamedTuple) -> None:
    takes_grad = compat.is_vmap_or_grad_active() and torch.is_grad_enabled()
    for x in filter(torch.is_tensor, args if compat.is_transformed() else ()):
        if forward_ad.unpack_dual(x).tangent is not None or (takes_grad and x.requires_grad):
            raise NotImplementedError(
                "graphfuse's fused ops support neither forward-mode AD nor torch.func's "
                "derivatives; use torch.autograd.grad, or the same function in graphfuse.reference"
            )
