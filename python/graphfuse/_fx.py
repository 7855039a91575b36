"""`torch.fx.symbolic_trace` records a call of a function or a module as one node."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor, nn
from torch.fx import Proxy

from . import _torch

P = ParamSpec("P")
T = TypeVar("T")


def leaf(function: Callable[P, T]) -> Callable[P, T]:
    """For a public function or a module's `forward`, whose checks need real tensors."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is not Tensor and isinstance(value, Proxy):
                return record(value.tracer, call, args, kwargs)
        return function(*args, **kwargs)

    # torch.compile counts recompilations by code object, so each wrapper gets its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.update_wrapper(call, function)


def record(tracer: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `leaf` does, for a function that cannot be wrapped."""
    if type(tracer).__module__ == "torch_geometric.nn.fx":
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        if any(isinstance(given.get(name), Proxy) for name in ("graph", "adjacency")):
            raise TypeError(
                f"to_hetero would not sum the results of {function.__name__} over the relations; "
                "call it inside a MessagePassing layer, or use one from graphfuse.pyg"
            )
    kind, target = "call_function", function
    if args and isinstance(module := args[0], nn.Module):
        if module is tracer.root:  # no node can name the root
            target, args = lambda *rest, **named: function(module, *rest, **named), args[1:]
        elif type(module).forward is function and not _torch.has_hooks(module):
            # Hooks and a subclass's forward have been traced already, and must not run twice.
            kind, target, args = "call_module", tracer.path_of_module(module), args[1:]
    named = {name: _argument(tracer, value) for name, value in kwargs.items()}
    return tracer.create_proxy(kind, target, tuple(_argument(tracer, x) for x in args), named)


def _argument(tracer: Any, value: Any) -> Any:
    """What fx has no notation for, such as a Graph, is kept as it keeps a constant tensor."""
    if value is None or isinstance(value, (Proxy, Tensor, nn.Module, int, float, str, tuple, list)):
        return value
    setattr(tracer.root, name := tracer.get_fresh_qualname("_graph_constant"), value)
    return tracer.create_proxy("get_attr", name, (), {})
