"""`DropoutKernels` on the CPU: call csrc/dropout/."""

from torch import Tensor

from ..._core.cpp import kernel
from .spec import ACTIVATIONS, Epilogue

_dropout, _rectify = kernel("dropout"), kernel("rectify")


def fields(epilogue: Epilogue) -> tuple[int, float, Tensor | None]:
    return ACTIVATIONS.index(epilogue.activation), epilogue.p, epilogue.seed


def dropout(
    epilogue: Epilogue, x: Tensor, grad: Tensor | None, out: Tensor, first: int = 0
) -> None:
    _dropout((1, x.numel()), x.dtype, *fields(epilogue), first, x, grad, out)


def rectify(epilogue: Epilogue, x: Tensor, passes: Tensor, out: Tensor, is_gradient: bool) -> None:
    _rectify((1, x.numel()), x.dtype, epilogue.p, epilogue.seed, is_gradient, x, passes, out)
