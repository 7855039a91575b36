"""`FusedDropout`."""

import warnings

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ... import _checks, _fx, _torch
from ..._public import FusedModule, public
from .functions import dropout
from .kernels import checked_activation
from .reference import activate


@public()
class FusedDropout(FusedModule, nn.Dropout):
    """`graphfuse.dropout` as a module, in place of `nn.Dropout`. It drops only in training.

    What the kernels cannot take, such as a nested tensor or a torch.func transform, goes to torch's
    dropout, with torch's masks.

    Args:
        p, inplace, activation: as in `graphfuse.dropout`. The input may have any shape.

    >>> gf.FusedDropout(0.5, activation="relu")(torch.randn(5, 16)).shape
    torch.Size([5, 16])
    """

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, activation: str | None = None
    ) -> None:
        super().__init__(_checks.fraction("p", p), inplace)
        self.activation = checked_activation(activation)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript compiles only what follows this block
            if isinstance(input, Proxy):
                return _fx.record(input.tracer, FusedDropout.forward, (self, input), {})
            if _is_fusable(input):
                options = self.p, self.training, self.inplace
                out = dropout(input, *options, activation=self.activation)
                if out is input or input.is_contiguous():
                    return out
                return torch.empty_like(input).copy_(out)  # torch's strides, which a view may need
        out = activate(input, self.activation)
        if self.inplace and self.activation is not None:
            return input.copy_(nn.functional.dropout(out, self.p, self.training))
        return nn.functional.dropout(out, self.p, self.training, self.inplace)

    def __prepare_scriptable__(self) -> "FusedDropout":
        warnings.warn(
            "under TorchScript, FusedDropout is torch's dropout and runs unfused; "
            "torch.compile and torch.export keep the fused kernels",
            stacklevel=1,
        )
        return self

    def extra_repr(self) -> str:
        activation = "" if self.activation is None else f", activation={self.activation!r}"
        return super().extra_repr() + activation


def _is_fusable(x: Tensor) -> bool:
    is_transformed = not torch.compiler.is_compiling() and _torch.is_transformed()
    return _checks.is_floating(x) and not is_transformed
