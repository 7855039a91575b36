"""What a back end does for activation and dropout. The conventions are those of norm/kernels.py."""

import functools
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ... import _checks
from .mask import draw_seed

ACTIVATIONS = (None, "relu", "leaky_relu", "elu", "gelu")  # in the order of csrc/dropout/api.h


class Epilogue(NamedTuple):
    """x -> dropout(activation(x)), as the last thing that a pass does."""

    activation: str | None = None
    p: float = 0.0
    seed: Tensor | None = None  # exactly if p > 0

    @staticmethod
    def draw(x: Tensor, activation: str | None, dropout: float) -> "Epilogue":
        """Checks the arguments. Without dropout, torch's generator is left alone."""
        if activation is None and type(dropout) is float and not dropout:
            return NO_EPILOGUE
        activation, p = checked_activation(activation), _checks.fraction("dropout", dropout)
        return Epilogue(activation, p, draw_seed(x) if p else None)

    def is_identity(self) -> bool:
        return self.activation is None and self.seed is None


NO_EPILOGUE = Epilogue()


def checked_activation(activation: Any) -> str | None:
    if activation not in ACTIVATIONS:
        names = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"activation must be one of {names}, got {activation!r}")
    return activation


class DropoutKernels(Protocol):
    def dropout(
        self, epilogue: Epilogue, x: Tensor, grad: Tensor | None, out: Tensor, first: int = 0
    ) -> None:
        """out = epilogue(x), or given `grad`, the gradient in x. All are contiguous, in any shape.

        x starts at element `first` of the mask.
        """

    def rectify(
        self, epilogue: Epilogue, x: Tensor, passes: Tensor, out: Tensor, is_gradient: bool
    ) -> None:
        """`dropout` for a ReLU, which sets a bit of `passes` wherever x is above 0 or NaN.

        `passes` is int32, with element i at bit i % 32 of word i // 32. With `is_gradient`, x is
        the gradient in the result, and those bits are read.
        """


@functools.cache
def dropout_kernels(backend: str) -> DropoutKernels:
    if backend == "cpp":
        from . import cpp

        return cpp
    if backend == "triton":
        import graphfuse_triton.dropout

        return graphfuse_triton.dropout
    from . import plain

    return plain
