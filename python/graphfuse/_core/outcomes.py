"""How each piece of work ran, for `graphfuse.summary`. Nothing is kept while nobody listens."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

FUSED, IN_CHUNKS, AS_IT_WAS = "fused", "in chunks", "as it was"

Listener = Callable[[str, str, str | None], None]
_listeners: dict[int, Listener] = {}  # by thread


def note(how: str, why: str = "", subject: str | None = None) -> None:
    """Without a subject, it is about the layer that is running."""
    if not torch.compiler.is_compiling() and (listener := _listeners.get(threading.get_ident())):
        listener(how, why, subject)


@contextlib.contextmanager
def heard_by(listener: Listener) -> Iterator[None]:
    _listeners[threading.get_ident()] = listener
    try:
        yield
    finally:
        del _listeners[threading.get_ident()]
