"""Weights that training moves. Fused optimisers do so behind the version counter's back."""

from weakref import WeakSet

import torch
from torch import Tensor

from .. import _advice, _torch

_SAMPLES = 1024  # of a parameter's values; an optimiser moves nearly all of them
_storages: WeakSet[torch.UntypedStorage] = WeakSet()


def note(weight: Tensor) -> Tensor | None:
    """Record the parameter that learnable weights are, or that a few ops made them from."""
    parameter, node = weight if weight.is_leaf else None, weight.grad_fn
    for _ in range(8):
        if node is None or (parameter := getattr(node, "variable", None)) is not None:
            break
        node = next((earlier for earlier, _ in node.next_functions if earlier is not None), None)
    if parameter is None or not _torch.is_plain(parameter):
        return None
    _storages.add(parameter.untyped_storage())
    return parameter


def holds_parameter(storage: torch.UntypedStorage) -> bool:
    return storage in _storages


class Watch:
    """Tells the user once that a parameter has left a Graph's snapshot behind."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter, self._state = parameter, self._state_of(parameter)
        self._samples = parameter.detach().reshape(-1)[:: parameter.numel() // _SAMPLES + 1]
        self._originals = self._samples.clone()
        self._is_new = True
        self._asked: tuple[Tensor, torch.cuda.Event] | None = None

    @staticmethod
    def _state_of(parameter: Tensor) -> tuple[int | None, int]:
        return _torch.version_of(parameter), parameter.data_ptr()

    def has_warned(self) -> bool:
        if has_moved := self._state_of(self._parameter) != self._state or self._samples_differ():
            _advice.warn_once(
                "this Graph holds a snapshot of learnable weights, and their parameter has changed "
                "since, so training does not reach the result; call graph.with_weights(weights) "
                "in every forward pass, or pass weights.detach() if the snapshot is meant",
                about=self,
            )
        return has_moved

    def _samples_differ(self) -> bool:
        """A GPU is not waited for: a later call reads its answer."""
        samples, is_new, self._is_new = self._samples, self._is_new, False
        if is_new:  # a Graph that is made anew for each call, as it should be, pays nothing more
            return False
        if not samples.is_cuda:
            return samples.is_cpu and not samples.equal(self._originals)
        if _torch.is_capturing(samples):
            return False
        if (asked := self._asked) is None:
            answer = samples.ne(self._originals).any().to("cpu", non_blocking=True)
            self._asked = answer, torch.cuda.current_stream(samples.device).record_event()
        elif asked[1].query():
            self._asked = None
            return bool(asked[0])
        return False
