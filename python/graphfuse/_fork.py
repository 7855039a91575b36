"""Staying clear of OpenMP in a forked child, where it would wait for the parent's threads for ever.

Even a small torch op may enter it, and nothing tells whether the parent had started them.
"""

import functools
import multiprocessing
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

# graphfuse may be imported only after the fork.
_is_forked = bool(multiprocessing.parent_process()) and (
    multiprocessing.get_start_method(allow_none=True) == "fork"
)


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def on_one_thread_if_forked(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _is_forked or (threads := torch.get_num_threads()) == 1:
            return function(*args, **kwargs)
        try:
            torch.set_num_threads(1)
            return function(*args, **kwargs)
        finally:
            torch.set_num_threads(threads)

    return call
