"""Reaching the calls of `F.dropout` in a model's forward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._core import checks, compat, outcomes
from ..._core.extensions import Extension, extend
from ..._core.public import leaf, public
from .api import FusedDropout, is_fusable, with_torchs_strides

NAME = "F.dropout"
# The ReLU before a dropout would keep its whole result for backward, where the kernels keep a bit.
_SUBSTITUTED = frozenset([functional.dropout, functional.relu, torch.relu, Tensor.relu])
_LEAST_FOR_RELU = 1 << 20  # elements; below, torch's shorter call is worth more


def drops(input: object, p: object = 0.5, training: object = True, inplace: bool = False) -> bool:
    """Whether this call of F.dropout draws a mask."""
    return training is True and isinstance(p, float) and 0 < p < 1


def why_left(x: Tensor) -> str | None:
    if not (checks.is_floating(x) and compat.is_eager(x)):
        return "its input is no plain floating-point tensor, or is being traced"
    if not x.is_cpu:
        return "on a GPU, torch's dropout is one kernel already"
    if compat.may_be_replayed():
        # The second run would be outside the model's forward, and would draw torch's mask.
        return "it is in a region that backward may run again"
    return None


class _Substitute(compat.OwnMode):
    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if function not in _SUBSTITUTED or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if function is not functional.dropout:
            is_usual = len(args) == 1 and kwargs in ({}, {"inplace": False})
            if is_usual and not why_left(args[0]) and args[0].numel() >= _LEAST_FOR_RELU:
                return with_torchs_strides(args[0], 0.0, False, False, "relu")
        elif drops(*args, **kwargs) and not why_left(args[0]):
            outcomes.note(outcomes.FUSED, subject=NAME)
            return with_torchs_strides(*args, **kwargs)
        return function(*args, **kwargs)


@public()
@leaf
def traced_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """What stands for F.dropout in a graph of torch.fx. It is named here for pickles."""
    if drops(input, p, training) and is_fusable(input) and input.is_cpu:
        outcomes.note(outcomes.FUSED, subject=NAME)
        return with_torchs_strides(input, p, training, inplace)
    return functional.dropout(input, p, training, inplace)


def reach_calls(model: nn.Module) -> None:
    """A GraphModule, such as `to_hetero` gives, makes its own classes, so its graph is edited."""
    if isinstance(model, torch.fx.GraphModule):
        for node in [x for x in model.graph.nodes if x.target is functional.dropout]:
            with model.graph.inserting_after(node):
                fused = model.graph.call_function(traced_dropout, node.args, node.kwargs)
            node.replace_all_uses_with(fused)
            model.graph.erase_node(node)
        model.recompile()
    elif not isinstance(model, (FusedDropout, torch.jit.ScriptModule)):
        extend(model, WithFusedDropout)


def _substituting(
    model: nn.Module, run: Callable[..., object], /, *args: Any, **kwargs: Any
) -> object:
    """A mode belongs to its thread, and makes every call of torch's a little slower."""
    if torch.compiler.is_compiling() or not model.training or compat.is_in_mode(_Substitute):
        return run(*args, **kwargs)
    if not next(model.parameters(), torch.empty(0, device="cpu")).is_cpu:
        return run(*args, **kwargs)
    with _Substitute():
        return run(*args, **kwargs)


@public()
class WithFusedDropout(Extension):
    """What `accelerate(dropout=True)` adds to a model. It is named here for pickles."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__bases__[0] is WithFusedDropout:

            @functools.wraps(cls.forward)  # torch.fx and PyG read its signature
            def forward(self: nn.Module, /, *args: object, **kwargs: object) -> object:
                return _substituting(self, super(cls, self).forward, *args, **kwargs)  # type: ignore[misc]

            cls.forward = forward

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Some models, such as PyG's Sequential, hold a `forward` that hides their class's."""
        return _substituting(self, super().__call__, *args, **kwargs)
