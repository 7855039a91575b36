"""Registering ops, and differentiating them a second time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.autograd import Info, make_autograd_impl
from torch.autograd import forward_ad

from .. import _backends
from .._primitives import Backend

_library = torch.library.Library("graphfuse", "DEF")


def backend_on(name: str, x: Tensor) -> Backend:
    """The back end that an op names. An exported program may have moved since it was chosen."""
    if problem := _backends.why_not(name, x.device):
        raise RuntimeError(
            f"the {name!r} back end cannot run on {x.device}: {problem} "
            "(an exported program keeps the back end that it was exported with)"
        )
    return _backends.load(name)


def define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *, capturable: bool = True
) -> Any:
    """Register an op. Lighter per call than `torch.library.custom_op`."""
    tags = [torch.Tag.pt2_compliant_tag] + ([] if capturable else [torch.Tag.cudagraph_unsafe])
    name = _library.define(schema, tags=tags)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(torch.ops.graphfuse, name).default
    torch.library.register_fake(op, fake, lib=_library)
    return op


def define_gradient(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Register autograd. `backward` need only return the gradients of the leading inputs."""
    num_inputs = len(op._schema.arguments)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)

    def padded(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        leading = () if all(grad is None for grad in grads) else backward(ctx, *grads)
        return (*leading, *[None] * (num_inputs - len(leading)))

    # This is `torch.library.register_autograd`, which alone would drop tangents without a word.
    reverse_mode = make_autograd_impl(op, Info(padded, setup_context))

    def kernel(keyset: Any, *inputs: Any) -> Any:
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            _refuse_other_modes([value for value in inputs if isinstance(value, Tensor)])
        return reverse_mode(keyset, *inputs)

    _library.impl(op, kernel, "Autograd", with_keyset=True)


def _refuse_other_modes(tensors: Sequence[Tensor]) -> None:
    transformed = torch._C._are_functorch_transforms_active() and torch.is_grad_enabled()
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
