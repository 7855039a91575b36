"""The one way from a call to its kernel, with autograd and torch.library where they are needed.

Exported programs name the ops and their arguments, so a schema may only gain arguments, at its
end and with defaults.
"""

import re
from ast import literal_eval
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _backends, _fork, _torch

_library = torch.library.Library("graphfuse", "DEF")
Outputs = tuple[Tensor | None, ...]


class Binding:
    """What an op derives from its arguments: its kernels, the layout, and so on.

    Backward gets forward's. One that `spans_ranks` holds what no schema can carry.
    """

    spans_ranks = False


class Op:
    """An eager call runs `kernel(bind(*inputs), *inputs)`. Any other goes through the dispatcher.

    `kernel` and `fake` return a tuple, with None for an output that is not wanted. No kernel runs
    if the first input is empty. `check` is for traced and exported programs, which call the op on
    whatever they are given.

    `custom_op` and `register_autograd` would do, but they cost more per call than all the steps
    on a small graph, and they drop forward-mode tangents without a word.
    """

    def __init__(
        self,
        schema: str,
        bind: Callable[..., Binding],
        kernel: Callable[..., Outputs],
        fake: Callable[..., Outputs],
        check: Callable[..., None] | None = None,
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        self._bind, self._kernel, self._fake = bind, kernel, fake
        arguments = re.split(r"[()]", schema)[1].split(", ")
        defaults = [literal_eval(argument.partition("=")[2] or "None") for argument in arguments]
        self._tensors = [i for i, argument in enumerate(arguments) if argument.startswith("Tensor")]
        self._differentiable: Sequence[int] = ()
        self._for_onnx: Callable[..., Outputs] | None = None

        def completed(function: Callable[..., Any]) -> Callable[..., Any]:
            """The dispatcher leaves out the last arguments while they equal their defaults."""
            return lambda *inputs: function(*inputs, *defaults[len(inputs) :])

        @completed
        def checked(*inputs: Any) -> Any:
            hint = " (an exported program keeps the back end that it was exported with)"
            _backends.require(inputs[arguments.index("str backend")], inputs[0].device, hint)
            if check is not None:
                check(*inputs)
            return _as_declared(self._run(None, inputs)[1], inputs)

        @completed
        def tracked(*inputs: Any) -> Any:
            _refuse_other_modes(inputs)
            return _as_declared(self._track(self._redispatch, None, inputs), inputs)

        self._name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag, *tags])
        _library.impl(self._name, checked, "CompositeExplicitAutograd")
        _library.impl(self._name, tracked, "Autograd")
        self._overload = getattr(torch.ops.graphfuse, self._name).default
        faked = completed(lambda *inputs: _as_declared(fake(*inputs), inputs))
        torch.library.register_fake(self._overload, faked, lib=_library)

    def define_gradient(
        self,
        save: Callable[..., None],
        gradients: Callable[..., Any],
        inputs: Sequence[int] = (0,),
        outputs: int = 1,
    ) -> None:
        """`gradients(ctx, *grads)` maps those of the first `outputs` to those of the `inputs`.

        `save(ctx, inputs, outputs)` sees all of both. `ctx.binding` is forward's, if that was a
        direct call. It, and whatever `save` puts in `ctx.held`, go when saved tensors do.
        """

        def forward(ctx: Any, run: Any, binding: Any, given: Any, extra: Any, *_: Any) -> Outputs:
            (ctx.binding, results), ctx.held = run(binding, given), None
            ctx.set_materialize_grads(False)
            save(ctx, given, results)
            extra += results[outputs:]  # past autograd, which charges for each tensor it sees
            return results[:outputs]

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
            if torch.is_grad_enabled() and ctx.binding and ctx.binding.spans_ranks:
                raise RuntimeError(
                    "second derivatives (create_graph=True) are not supported with a ShardedGraph "
                    "or a process_group"
                )
            is_used = grads[0] is not None or grads[-1] is not None
            found = gradients(ctx, *grads) if is_used else [None] * len(inputs)
            if not _torch.is_graph_retained():
                ctx.binding = ctx.held = None  # or a loss that is kept would keep the graph
            return None, None, None, None, *found

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(f"Graphfuse_{self._name}", (torch.autograd.Function,), methods)
        self._apply, self._differentiable = _torch.bare_apply(function), inputs

    def define_for_onnx(self, formula: Callable[..., Outputs]) -> None:
        """ONNX has no such op, so its exporters record `formula(*inputs)`, in plain PyTorch."""
        self._for_onnx = formula

    def __call__(self, *inputs: Any, binding: Binding | None = None) -> Sequence[Any]:
        if binding and binding.spans_ranks:
            _refuse_other_modes(inputs)
            if torch.jit.is_tracing() or _torch.is_exporting_onnx():
                raise RuntimeError("a trace cannot record a ShardedGraph or a process_group")
        elif torch.compiler.is_compiling() or _torch.needs_dispatcher(inputs, self._tensors):
            if self._for_onnx is not None and _torch.is_exporting_onnx():
                return self._for_onnx(*inputs)
            return _as_tuple(self._overload(*inputs))
        return self._track(self._run, binding, inputs)

    def _track(self, run: Callable[..., Any], binding: Any, inputs: Sequence[Any]) -> Outputs:
        if torch.is_grad_enabled():
            tensors = [inputs[i] for i in self._differentiable]
            for x in tensors:
                if x is not None and x.requires_grad:
                    extra: list[Tensor | None] = []
                    return *self._apply(run, binding, inputs, extra, *tensors), *extra
        return run(binding, inputs)[1]

    @_fork.on_one_thread_if_forked
    def _run(self, binding: Binding | None, inputs: Sequence[Any]) -> tuple[Any, Outputs]:
        if inputs[0].numel() == 0:
            return None, tuple(None if x is None else x.zero_() for x in self._fake(*inputs))
        binding = binding or self._bind(*inputs)
        return binding, self._kernel(binding, *inputs)

    def _redispatch(self, _: None, inputs: Sequence[Any]) -> tuple[None, Outputs]:
        with _torch.below_autograd():
            return None, _as_tuple(self._overload(*inputs))


def bind_nothing(*_: Any) -> Binding:
    """The `bind` of an op that derives nothing from its arguments."""
    return Binding()


def like_first(x: Tensor, *_: Any) -> Outputs:
    """The `fake` of an op whose result has the shape of its first input."""
    return (x.new_empty(x.shape),)


def _as_declared(outputs: Outputs, inputs: Sequence[Any]) -> Any:
    tensors = tuple(inputs[0].new_empty(0) if x is None else x for x in outputs)
    return tensors if len(tensors) > 1 else tensors[0]


def _as_tuple(outputs: Any) -> Outputs:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def _refuse_other_modes(inputs: Sequence[Any]) -> None:
    takes_grad = _torch.is_vmap_or_grad_active() and torch.is_grad_enabled()
    for x in filter(torch.is_tensor, inputs if _torch.is_transformed() else ()):
        if forward_ad.unpack_dual(x).tangent is not None or (takes_grad and x.requires_grad):
            raise NotImplementedError(
                "graphfuse's fused ops support neither forward-mode AD nor torch.func's "
                "derivatives; use torch.autograd.grad, or the same function in graphfuse.reference"
            )


def differentiable_gradients(
    formula: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """Gradients through plain PyTorch, for `create_graph=True`."""
    # Views keep the partial derivatives apart when one input was computed from another.
    views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    wanted = [view for view in views if view is not None and view.requires_grad]
    output = formula(*views)
    if not output.requires_grad:
        return [None] * len(views)
    found = iter(torch.autograd.grad(output, wanted, grad, create_graph=True, allow_unused=True))
    return [next(found) if view is not None and view.requires_grad else None for view in views]
