"""One call of captured code: which of torch's functions are recorded, and which are run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...._core import compat, outcomes
from ..message.one_edge import Function
from .deferred import Deferred, EdgeRecorder, WritesValues, deferred_in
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
_MEMORY_OR_HISTORY = _GRADIENTS | {
    *("__set__", "data", "grad_fn", "register_hook", "retain_grad", "requires_grad_", "detach_"),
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
        self._copies: dict[tuple[int, int, bool], tuple[Tensor, Tensor]] = {}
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
            ends = defer(self._edge_index.t()).t()
            self._recorder.ends = ends.node
            out = function(ends, **{k: defer(x) if k in per_edge else x for k, x in kwargs.items()})
            with compat.without_subclass_functions():
                out = self.values.real_in(out, "the layer returns a value for each edge")
                self.values.compute_all("the layer keeps a value for each edge")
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
            return function(*args, **kwargs)
        if name in _FACTORIES and isinstance(x := args[0], Deferred):
            return function(torch.empty(0, dtype=x.dtype, device=x.device), *args[1:], **kwargs)
        given, why = deferred_in(args, kwargs), f"`{name}` needs the values of all edges"
        if name not in _MEMORY_OR_HISTORY and self.can_record(given):
            if scatter := self.scatters.twin_of(function, args, kwargs):
                try:
                    return scatter()
                except Unfit as unfit:
                    why = str(unfit)
            else:
                try:
                    return self._record(function, name, args, kwargs)
                except WritesValues as error:
                    self.values.compute_all(why := str(error))
                except Exception as error:  # if the caller is at fault, it is raised again below
                    why = str(error)
        elif name in _GRADIENTS or _may_write(name, kwargs):
            self.values.compute_all(why)
        real_args, real_kwargs = self.values.real_in((args, kwargs), why)
        out = function(*real_args, **real_kwargs)
        for x in given:
            x.capture.values.catch_up(x)
        return out

    def can_record(self, given: Sequence[Deferred]) -> bool:
        is_own = self._is_open and all(x.capture is self for x in given)
        if not is_own or self._evaluation.is_in_a_new_region():
            return False
        return all(self.values.is_recordable(x) for x in given)

    def _record(
        self, function: Function, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> object:
        if len(args) > (place := _TABLE_PLACES.get(name, len(args))):
            table, others = args[place], (*args[:place], *args[place + 1 :])
            if name == "index_select" and len(args) == 3 and (axis := args[1] % table.dim()):
                rows = self._record(function, name, (table.movedim(axis, 0), 0, args[2]), {})
                return self._record(lambda x: x.movedim(0, axis).contiguous(), "", [rows], {})
            if deferred_in(others, kwargs):
                args = (*args[:place], self._copy_of(table), *args[place + 1 :])
        with self.values.recording():
            return function(*args, **kwargs)

    def _copy_of(self, table: Tensor) -> Tensor:
        """A gather makes a copy, so its table may be changed afterwards, even before backward."""
        if isinstance(table, Deferred):
            if table.root().computed is None:
                return table
            table = self.values.real_in(table, "")  # it has a row for each node, and E equals N
        key = id(table), compat.version_of(table), torch.is_grad_enabled()
        if key not in self._copies:
            self._copies[key] = table, table.clone(memory_format=torch.contiguous_format)
        return self._copies[key][1]


def _may_write(name: str, kwargs: dict[str, object]) -> bool:
    is_operator = name.startswith("__") and not name.startswith(("__i", "__set"))
    return (name.endswith("_") and not is_operator) or bool(kwargs.get("inplace"))
