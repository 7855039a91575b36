"""`dropout` and `FusedDropout`."""

import warnings

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ..._core import backends, checks, compat
from ..._core.public import FusedModule, leaf, public, record
from . import op, spec
from .spec import Epilogue, activate, checked_activation


@public()
@leaf
def dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    activation: str | None = None,
) -> Tensor:
    """dropout(activation(x)) in one pass, with no mask stored. x may have any shape.

    Args:
        p: the chance that an element becomes 0. The others are divided by 1 - p.
        training: False leaves out the dropout.
        inplace: copy the result into x, and return x. That costs a pass and saves nothing.
        activation: None, "relu", "leaky_relu", "elu" or "gelu", with torch's default parameters.

    >>> gf.dropout(torch.tensor([-1.0, 2.0]), training=False, activation="relu")
    tensor([0., 2.])
    """
    p, activation = checks.fraction("p", p), checked_activation(activation)
    if activation is None and not (training and p):
        return x
    checks.floating("x", x)
    out = _apply(x, activation, p if training else 0.0, inplace)
    return x.copy_(out) if inplace else out


@compat.untraced_on_old_torch
def _apply(x: Tensor, activation: str | None, p: float, inplace: bool) -> Tensor:
    backend, epilogue = backends.name_for(x.device), Epilogue.draw(x, activation, p)
    if backend == backends.REFERENCE:
        return spec.formula(x.clone() if inplace else x, epilogue)
    is_saved = activation is not None and x.requires_grad and torch.is_grad_enabled()
    # torch.jit.trace runs the call again under no_grad, and wants the same op both times.
    if activation == "relu" and (is_saved or torch.jit.is_tracing()):
        return op.rectify(op.RectifyArguments(x, None, epilogue.p, epilogue.seed, backend))[0]
    x = x.clone() if inplace and is_saved else x
    return op.dropout(op.DropoutArguments(x, *epilogue, backend))[0]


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
        super().__init__(checks.fraction("p", p), inplace)
        self.activation = checked_activation(activation)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript compiles only what follows this block
            if isinstance(input, Proxy):
                return record(input, FusedDropout.forward, (self, input), {})
            if is_fusable(input):
                return with_torchs_strides(
                    input, self.p, self.training, self.inplace, self.activation
                )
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


def is_fusable(x: Tensor) -> bool:
    """A tensor with ops of its own, such as a captured layer's message, knows torch's dropout."""
    if not checks.is_floating(x) or torch.compiler.is_compiling():
        return checks.is_floating(x)
    return not (compat.is_transformed() or compat.has_own_ops(x))


def with_torchs_strides(
    x: Tensor, p: float, training: bool, inplace: bool, activation: str | None = None
) -> Tensor:
    """A later view may need them."""
    out = dropout(x, p, training, inplace, activation=activation)
    return out if out is x or x.is_contiguous() else torch.empty_like(x).copy_(out)
