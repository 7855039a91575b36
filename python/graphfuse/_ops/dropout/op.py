"""graphfuse::dropout on x of any shape. Each direction is one pass.

graphfuse::rectify is the same for a ReLU whose gradient is needed. It keeps one bit an element in
place of x, so x may be changed in place afterwards, as after torch's ReLU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.library import Outputs
from ..._core.tensors import empty, stored
from ..base import Backward, Binding, Gradients, Op
from . import spec
from .spec import Epilogue, dropout_kernels


class DropoutArguments(NamedTuple):
    x: Tensor
    activation: str | None
    p: float
    seed: Tensor | None
    backend: str


class _Dropout(Op[DropoutArguments, Binding]):
    name, signature = "dropout", DropoutArguments

    def check(self, args: DropoutArguments) -> None:
        checks.floating("x", args.x)

    def forward(self, bound: Binding, args: DropoutArguments) -> Outputs:
        return (self._pass(args, args.x, None),)

    def backward(self, bound: Binding, args: DropoutArguments, given: Backward) -> Gradients:
        if args.activation is None:  # a mask is its own transpose
            return {"x": self._pass(args, given.grad, None)}
        return {"x": self._pass(args, args.x, stored(given.grad))}

    def formula(self, args: DropoutArguments) -> Outputs:
        return (spec.formula(args.x, Epilogue(args.activation, args.p, args.seed)),)

    def linear_inputs(self, args: DropoutArguments, *_: object) -> Sequence[str]:
        return ("x",) if args.activation is None else ()

    def _pass(self, args: DropoutArguments, x: Tensor, grad: Tensor | None) -> Tensor:
        epilogue, out = Epilogue(args.activation, args.p, args.seed), empty(x)
        dropout_kernels[args.backend].dropout(epilogue, stored(x), grad, out)
        return out


class RectifyArguments(NamedTuple):
    x: Tensor
    passes: Tensor | None  # if given, these bits take the ReLU's place
    p: float
    seed: Tensor | None
    backend: str


class _Rectify(Op[RectifyArguments, Binding]):
    """Returns the result, and the ReLU's bits unless they were given."""

    name, signature = "rectify", RectifyArguments
    num_outputs, num_kept = 2, 1

    def check(self, args: RectifyArguments) -> None:
        checks.floating("x", args.x)

    def fake(self, args: RectifyArguments) -> Outputs:
        return args.x.new_empty(args.x.shape), _bits(args.x) if args.passes is None else None

    def forward(self, bound: Binding, args: RectifyArguments) -> Outputs:
        x, passes, p, seed, backend = args
        out, bits = empty(x), _bits(x) if passes is None else stored(passes)
        epilogue = Epilogue("relu", p, seed)
        dropout_kernels[backend].rectify(epilogue, stored(x), bits, out, passes is not None)
        return out, bits if passes is None else None

    def backward(self, bound: Binding, args: RectifyArguments, given: Backward) -> Gradients:
        _, passes, p, seed, backend = args
        passes = given.kept[0] if passes is None else passes
        return {"x": self.forward(bound, RectifyArguments(given.grad, passes, p, seed, backend))[0]}

    def linear_inputs(self, *_: object) -> Sequence[str]:
        return ("x",)

    def tangent(self, args: RectifyArguments, kept: Outputs) -> RectifyArguments:
        return args._replace(passes=kept[0]) if args.passes is None else args


def _bits(x: Tensor) -> Tensor:
    """At least two words, since torch would tie an exported program to more or fewer than that."""
    return x.new_empty(torch.sym_max((x.numel() + 31) // 32, 2), dtype=torch.int32)


dropout, rectify = _Dropout(), _Rectify()
