"""One call of captured code: which of torch's functions are recorded, and which are run."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...._core import compat, outcomes
from ..message.one_edge import Function
from .deferred import Deferred, EdgeRecorder, WritesValues, deferred_in, is_plain
from .evaluation import Evaluation, Unfit
from .scatters import Scatters
from .values import Values

T = TypeVar("T")

# Functions and properties, by what they need of a tensor. All others are made of torch's ops.
_DESCRIPTIONS = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "stride", "is_contiguous", "dtype"),
    *("is_floating_point", "is_complex", "element_size", "device", "is_cpu", "is_cuda", "is_meta"),
    *("layout", "is_sparse", "is_sparse_csr", "is_nested", "requires_grad"),
}
_FACTORIES = {"new_zeros", "new_ones", "new_empty", "new_full", "new_tensor", "new"}
_GRADIENTS = {"backward", "grad"}
_WATCHES = {"register_hook", "retain_grad"}
_MEMORY_OR_HISTORY = _GRADIENTS | {
    *("__set__", "data", "grad_fn", "requires_grad_", "detach_"),
    *("apply_", "map_", "data_ptr", "storage", "untyped_storage", "share_memory_", "record_stream"),
    *("numpy", "tolist", "__array__", "__dlpack__", "__cuda_array_interface__"),
    *("__reduce_ex__", "__deepcopy__", "__repr__", "__format__"),
}
_TABLE_PLACES = {"index_select": 0, "__getitem__": 0, "gather": 0, "embedding": 1}


class Capture:
    """`owner` is the object that holds the edges, for as long as their layout is of use."""

    def __init__(self, edge_index: Tensor, owner: object) -> None:
        self._edge_index, self._is_open = edge_index, True
        self._recorder = EdgeRecorder(self, edge_index)
        self._evaluation = Evaluation(self._recorder, edge_index, owner)
        self._copies: dict[tuple[int, int, int, bool], tuple[Tensor, Tensor]] = {}
        self.values = Values(self._recorder, self._evaluation)
        self.scatters = Scatters(self._recorder, self._evaluation)

    def run(
        self, function: Callable[..., T], kwargs: dict[str, Any], per_edge: Collection[str]
    ) -> T:
        """function(edge_index, **kwargs). Those named `per_edge` may have a row for each edge."""
        if self._evaluation.is_in_a_new_region():
            outcomes.note(outcomes.AS_IT_WAS, "inside a checkpoint, a capture needs torch 2.8")
            return function(self._edge_index, **kwargs)
        defer = self.values.deferred
        try:
            named = {name: defer(x) if name in per_edge else x for name, x in kwargs.items()}
            out = function(self._deferred_ends(), **named)
            del named
            with compat.without_subclass_functions():
                out = self.values.given_out(out, "the layer returns a value for each edge")
                self.values.release()
            self._evaluation.report()
            return out
        finally:
            self._is_open = False
            self._copies.clear()

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        is_a_functions = name == "grad_fn" and self.values.has_foreign_history(args[0])
        if name in _DESCRIPTIONS or is_a_functions:
            real = None if is_a_functions or not args else getattr(args[0], "computed", None)
            return (
                function(*args, **kwargs) if real is None else function(real, *args[1:], **kwargs)
            )
        if name in _FACTORIES and isinstance(x := args[0], Deferred):
            return function(torch.empty(0, dtype=x.dtype, device=x.device), *args[1:], **kwargs)
        given, why = deferred_in(args, kwargs), f"`{name}` needs the values of all edges"
        if name in _WATCHES:
            self._is_open = False
            args[0].capture.values.watch(args[0], why)
            return function(*self.values.real_in(args, why), **kwargs)
        if function is torch.autograd.grad:
            for x in deferred_in(args[1:2], {}):
                x.capture.values.check_gradient_passes(x, why)
        elif name == "grad" and _retains_grad(args[0]):  # `backward(inputs=)` has come unseen
            args[0].capture.values.check_gradient_passes(args[0], why)
        # An extension's op may read the memory before anything is dispatched.
        is_opaque = compat.is_an_extensions_op(function)
        writes = name in _GRADIENTS or name == "data" or _may_write(name, kwargs)
        if name not in _MEMORY_OR_HISTORY and self.can_record(given):
            writes = False
            if scatter := self.scatters.twin_of(function, args, kwargs):
                try:
                    return scatter()
                except Unfit as unfit:
                    why = str(unfit)
            elif not is_opaque:
                try:
                    return self._record(function, name, args, kwargs)
                except WritesValues as error:
                    writes, why = True, str(error)
                except Exception as error:  # if the caller is at fault, it is raised again below
                    why = re.split(r"\n|\. A message|; use torch", str(error))[0]
        if name == "data":  # no version tells of an edit to it
            self._is_open = False
        with self.values.writing(args[0], why) if writes and args else contextlib.nullcontext():
            real_args, real_kwargs = self.values.real_in((args, kwargs), why)
            out = function(*real_args, **real_kwargs)
        for x in given:
            x.capture.values.catch_up(x)
            if x.is_floating_point() and _share_memory(out, x.computed):  # edits to it go unseen
                x.capture.values.compute_all(why)
        return next((x for x in given if x.was_bypassed and x.computed is out), out)

    def can_record(self, given: Sequence[Deferred]) -> bool:
        is_own = self._is_open and all(x.capture is self for x in given)
        if not is_own or self._evaluation.is_in_a_new_region():
            return False
        return all(self.values.is_recordable(x) for x in given)

    def _record(
        self, function: Function, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> object:
        if name == "index_select" and len(args) == 3 and (axis := args[1] % args[0].dim()):
            rows = self._record(function, name, (args[0].movedim(axis, 0), 0, args[2]), {})
            return self._record(lambda x: x.movedim(0, axis).contiguous(), "", [rows], {})
        place = _TABLE_PLACES.get(name, len(args))
        is_gather = place < len(args) and deferred_in((*args[:place], *args[place + 1 :]), kwargs)
        args = [self._copy_of(x, bool(is_gather) and at == place) for at, x in enumerate(args)]
        with self.values.recording():
            out = function(*args, **kwargs)
        if isinstance(out, Deferred) and out.dtype == torch.bool:
            self._evaluation.round_as_in_peaks([out.node])
        return out

    def _copy_of(self, x: Any, is_table: bool) -> object:
        """The op will run later, and its arguments may change before then, or before backward.

        Only what has a row for each edge is too large to copy.
        """
        if is_table and isinstance(x, Deferred) and x.root().computed is not None:
            x = self.values.real_in(x, "")  # it has a row for each node, and E equals N
        is_real = isinstance(x, Tensor) and is_plain(x)
        if not is_real or (self._recorder.rows in x.shape and not is_table):
            return x
        if not is_table:
            return x.clone(memory_format=torch.contiguous_format)
        key = id(x), x.data_ptr(), compat.version_of(x), torch.is_grad_enabled()
        if key not in self._copies or x.is_inference():  # which has no version
            self._copies[key] = x, x.clone(memory_format=torch.contiguous_format)
        return self._copies[key][1]

    def _deferred_ends(self) -> Deferred:
        ends: Deferred = self.values.deferred(self._edge_index.t()).t()
        self._recorder.ends = ends.node
        return ends


def _retains_grad(x: Deferred) -> bool:
    return x.retains_grad or (x.computed is not None and x.computed.retains_grad)


def _share_memory(x: object, y: Tensor | None) -> bool:
    if not (isinstance(x, Tensor) and compat.is_in_memory(x) and y is not None):
        return False
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()


def _may_write(name: str, kwargs: dict[str, object]) -> bool:
    is_operator = name.startswith("__") and not name.startswith(("__i", "__set"))
    return (name.endswith("_") and not is_operator) or bool(kwargs.get("inplace"))
