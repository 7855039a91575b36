"""Derived data, built on first use and safe to use from any thread or stream."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core import compat

T = TypeVar("T")


class Memo(dict[Hashable, Any]):
    """It has no lock, which a fork could inherit while held. Racing threads build equal values."""

    def remember(self, key: Hashable, build: Callable[[], T]) -> T:
        return self[key] if key in self else self.setdefault(key, build())


class _GpuMemo(Memo):
    """Another stream must wait for the stream that built a value.

    A value that was built during the capture of a CUDA graph is valid only in that graph's replays.
    """

    def __init__(self, sources: tuple[Tensor | None, ...], device: torch.device) -> None:
        self._device, self._is_captured = device, torch.cuda.is_current_stream_capturing()
        self._sources = self._entry(sources)

    def remember(self, key: Hashable, build: Callable[[], T]) -> T:
        is_capturing = torch.cuda.is_current_stream_capturing()
        if not is_capturing and not self._is_captured:
            self._share(*self._sources)
        if key not in self:
            if is_capturing != self._is_captured:
                return build()
            self.setdefault(key, self._entry(build()))
        value, builder, ready = self[key]
        if is_capturing:  # a capture may not wait for earlier work, which has ended anyway
            is_ordered = not self._is_captured or torch.cuda.current_stream(self._device) == builder
            return value if is_ordered else build()
        self._share(value, builder, ready)
        return value

    def _entry(self, value: T) -> tuple[T, torch.cuda.Stream, set[Hashable]]:
        return value, torch.cuda.current_stream(self._device), {compat.stream_of(self._device)}

    def _share(self, value: object, builder: torch.cuda.Stream, ready: set[Hashable]) -> None:
        if (stream := compat.stream_of(self._device)) not in ready:
            current = torch.cuda.current_stream(self._device)
            current.wait_stream(builder)
            _keep_for(current, value)
            ready.add(stream)


def _keep_for(stream: torch.cuda.Stream, value: object) -> None:
    if isinstance(value, Tensor):
        value.record_stream(stream)
    elif isinstance(value, (tuple, list)):
        for part in value:
            _keep_for(stream, part)


def memo_for(x: Tensor, *others: Tensor | None) -> Memo:
    """For what is derived from these tensors. A stream that uses the memo may use them too."""
    return _GpuMemo((x, *others), x.device) if x.is_cuda else Memo()
