"""`DropoutKernels` on the CPU: call csrc/dropout/."""

from torch import Tensor

from ..._backends.cpp import kernel
from .kernels import ACTIVATIONS, Epilogue

_dropout = kernel("dropout")


def fields(epilogue: Epilogue) -> tuple[int, float, Tensor | None]:
    return ACTIVATIONS.index(epilogue.activation), epilogue.p, epilogue.seed


def dropout(
    epilogue: Epilogue, x: Tensor, grad: Tensor | None, out: Tensor, first: int = 0
) -> None:
    _dropout((1, x.numel()), x.dtype, *fields(epilogue), first, x, grad, out)
