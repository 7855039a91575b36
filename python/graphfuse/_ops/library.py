"""Registering ops, and differentiating them a second time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _backends
from .._primitives import Backend

_library = torch.library.Library("graphfuse", "DEF")
_is_transformed = torch._C._are_functorch_transforms_active
_is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph


def backend_on(name: str, x: Tensor) -> Backend:
    """The back end that an op names. An exported program may have moved since it was chosen."""
    if problem := _backends.why_not(name, x.device):
        raise RuntimeError(
            f"the {name!r} back end cannot run on {x.device}: {problem} "
            "(an exported program keeps the back end that it was exported with)"
        )
    return _backends.load(name)


class Op:
    """A torch.library op under an autograd.Function.

    `custom_op` and `register_autograd` would do, but they cost more per call than all the steps
    on a small graph, and they drop forward-mode tangents without a word.
    """

    def __init__(
        self,
        schema: str,
        kernel: Callable[..., Any],
        fake: Callable[..., Any],
        *,
        capturable: bool = True,
    ) -> None:
        tags = [torch.Tag.pt2_compliant_tag] + ([] if capturable else [torch.Tag.cudagraph_unsafe])
        self._name = _library.define(schema, tags=tags)
        _library.impl(self._name, kernel, "CompositeExplicitAutograd")
        self._overload = getattr(torch.ops.graphfuse, self._name).default
        torch.library.register_fake(self._overload, fake, lib=_library)
        self._function: Any = None

    def define_gradient(self, save: Callable[..., None], gradients: Callable[..., Any]) -> None:
        """`gradients` need only return those of the leading inputs.

        What `save` puts in `ctx.held` is released when saved tensors are.
        """
        num_inputs = len(self._overload._schema.arguments)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self._without_autograd(*inputs)
            ctx.set_materialize_grads(False)
            ctx.held = None
            save(ctx, inputs, output)
            return output

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
            leading = () if all(grad is None for grad in grads) else gradients(ctx, *grads)
            if not _is_graph_retained():
                ctx.held = None
            return (*leading, *[None] * (num_inputs - len(leading)))

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._function = type(f"Graphfuse_{self._name}", (torch.autograd.Function,), methods)
        _library.impl(self._name, self._with_autograd, "Autograd")

    def __call__(self, *inputs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or _is_transformed():
            return self._overload(*inputs)
        return self._with_autograd(*inputs)  # saves a trip through the dispatcher

    def _with_autograd(self, *inputs: Any) -> Any:
        if forward_ad._current_level >= 0 or _is_transformed():
            _refuse_other_modes([value for value in inputs if isinstance(value, Tensor)])
        if self._function and torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
            return self._function.apply(*inputs)
        return self._without_autograd(*inputs)

    def _without_autograd(self, *inputs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self._overload(*inputs)


def _refuse_other_modes(tensors: Sequence[Tensor]) -> None:
    transformed = _is_transformed() and torch.is_grad_enabled()
    for tensor in tensors:
        has_tangent = forward_ad.unpack_dual(tensor).tangent is not None
        if has_tangent or (transformed and tensor.requires_grad):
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
