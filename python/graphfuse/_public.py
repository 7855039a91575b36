"""What keeps stored objects readable: public names in pickles, and format versions."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

T = TypeVar("T")


def public(module: str = "graphfuse") -> Callable[[T], T]:
    """Make pickles name a function or class by its public module, so that its file may move."""

    def rename(value: T) -> T:
        value.__module__ = module
        return value

    return rename


def check_format(kind: str, found: int, supported: int) -> None:
    if found > supported:
        raise ValueError(
            f"this {kind} was saved in format {found}, but this graphfuse reads formats up to "
            f"{supported}; upgrade graphfuse"
        )


class FusedModule(nn.Module):
    """Stamps pickles with a format version, and turns TorchScript away."""

    # Format 2 added options that format 1's reader would ignore. A class attribute gives each one
    # its default. torch puts the version in a state_dict's metadata too.
    _version = 2

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_format_version": FusedModule._version}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(type(self).__name__, state.pop("_format_version"), FusedModule._version)
        super().__setstate__(state)

    def __prepare_scriptable__(self) -> nn.Module:
        raise RuntimeError(
            f"{type(self).__name__} does not support TorchScript; use torch.compile or torch.export"
        )
