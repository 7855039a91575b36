"""Warnings for calls that keep their documented result, but are likely a mistake."""

import sys
import warnings
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from . import _torch

_LIBRARIES = ("graphfuse", "torch", "torch_geometric", "contextlib")
_by_line: set[Hashable] = set()
_by_object: WeakKeyDictionary[Any, set[Hashable]] = WeakKeyDictionary()


@_torch.constant_when_compiled
def warn_once(message: str, about: Any = None) -> None:
    """Once for a long-lived object that it is `about`, or else for the user's line of code.

    Python's own filter would do, but every `catch_warnings` makes it forget, and torch has many.
    """
    frame, depth = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, depth = frame.f_back, depth + 1
    given = _by_line if about is None else _by_object.setdefault(about, set())
    key = (message, frame.f_code.co_filename, frame.f_lineno) if about is None else message
    if key not in given:
        warnings.warn(message, stacklevel=depth)  # first, since a filter may make it an error
        given.add(key)
