"""Registering ops, and differentiating them a second time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("graphfuse", "DEF")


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

    torch.library.register_autograd(op, padded, setup_context=setup_context, lib=_library)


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
