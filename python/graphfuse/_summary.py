"""`summary`: one forward of a copy of a model, and a table of how its layers ran."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._core import compat, outcomes
from ._core.outcomes import AS_IT_WAS, FUSED, IN_CHUNKS
from ._core.public import public
from ._graph.formats import is_a
from ._ops.dropout import calls
from ._ops.dropout.api import FusedDropout
from ._ops.propagate.module import FusedGCNPlus
from ._ops.propagate.pyg_guard import is_listener

Outcome = tuple[str, str]  # how it ran, and why
_NOT_ASKED = "`accelerate(model, dropout=True)` fuses it, in training"


@public()
def summary(model: nn.Module, /, *inputs: object, **keywords: object) -> str:
    """A table of how each graph layer and dropout runs in `model(*inputs, **keywords)`, and why.

    It runs one forward of a copy of the model, with gradients on, and restores the generator. A
    layer runs "fused", "in chunks" of edges on torch's ops, or "as it was".

    >>> from torch_geometric.nn import GINEConv
    >>> model = gf.accelerate(GINEConv(torch.nn.Linear(64, 64), edge_dim=8))
    >>> edges = torch.randint(1000, (2, 50_000))
    >>> print(gf.summary(model, torch.randn(1000, 64), edges, torch.randn(50_000, 8)))
    layer        class     ran    why
    (the model)  GINEConv  fused
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        with _CopyingAnyTensor():
            twin = copy.deepcopy(model)
        watcher = _Watcher(twin)
        with outcomes.heard_by(watcher.note), watcher:
            twin(*inputs, **keywords)
    return _table([("layer", "class", "ran", "why"), *watcher.rows()])


class _CopyingAnyTensor(torch.overrides.TorchFunctionMode):
    """deepcopy refuses a CSR matrix, and a tensor with a history, which a layer may have kept."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if function is Tensor.__deepcopy__ and (args[0].grad_fn or args[0].layout != torch.strided):
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def _unless_noted(layer: nn.Module) -> Outcome | None:
    """How a call ran if it said nothing. None for a module that the table leaves out."""
    if isinstance(layer, (FusedDropout, FusedGCNPlus)):
        return FUSED, ""
    if isinstance(layer, nn.Dropout):
        return AS_IT_WAS, _NOT_ASKED
    if any(cls.__module__.startswith("dgl.nn.") for cls in type(layer).__mro__):
        return AS_IT_WAS, "DGL's layers are left"
    if is_a(layer, "graphfuse.pyg", "CapturedLayer"):
        if layer.explain:
            return AS_IT_WAS, "an explainer is attached"
        return AS_IT_WAS, "it is compiled or decomposed, or does not call `propagate`"
    if is_a(layer, "graphfuse.pyg._base", "FusedLayer"):
        return FUSED, ""
    if is_a(layer, "torch_geometric.nn", "MessagePassing") and not is_listener(layer):
        return AS_IT_WAS, "`accelerate` has not changed it"
    return None


class _Watcher(compat.OwnMode):
    """As a mode, it sees the calls of F.dropout that have not been fused."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._layers = {path: x for path, x in model.named_modules() if _unless_noted(x)}
        self._noted: dict[str, Counter[Outcome]] = {path: Counter() for path in self._layers}
        self._dropouts: Counter[Outcome] = Counter()
        self._running: list[str] = []
        self._is_asked = isinstance(model, calls.WithFusedDropout) and model.training
        for path, layer in self._layers.items():
            layer.forward = self._watched(path, layer.forward)

    def _watched(self, path: str, forward: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(forward)
        def run(*args: object, **kwargs: object) -> object:
            self._running.append(path)
            before = self._noted[path].total()
            out = forward(*args, **kwargs)
            if self._noted[path].total() == before:
                self.note(*_unless_noted(self._layers[path]) or ("", ""), None)
            self._running.pop()
            return out

        return run

    def note(self, how: str, why: str, subject: str | None) -> None:
        layer = self._layers[self._running[-1]] if self._running else None
        if subject is None or isinstance(layer, nn.Dropout):
            if layer is not None:
                self._noted[self._running[-1]][how, why] += 1
        elif not is_a(layer, "graphfuse.pyg._base", "FusedLayer"):
            self._dropouts[how, why] += 1

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        is_dropout = function is nn.functional.dropout and kwargs["p"] != 0
        if is_dropout and not compat.has_own_ops(args[0]):  # a message's is part of its layer
            why = calls.why_left(args[0]) if self._is_asked else None
            is_idle = not calls.drops(*args, **kwargs)
            self.note(AS_IT_WAS, "it drops nothing" if is_idle else why or _NOT_ASKED, calls.NAME)
        return function(*args, **kwargs)

    def rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [
            (path or "(the model)", type(layer).__name__, *_verdict(self._noted[path]))
            for path, layer in self._layers.items()
        ]
        for (how, why), count in self._dropouts.items():
            rows.append((f"({count} call{'s' * (count > 1)})", calls.NAME, how, why))
        return rows


def _verdict(noted: Counter[Outcome]) -> Outcome:
    """A layer is as quick as its slowest part."""
    hows = [how for how in (AS_IT_WAS, IN_CHUNKS, FUSED) if how in dict(noted.keys())]
    if not hows:
        return "never", "this forward does not call it"
    whys = [why for how, why in noted if how == hows[0] and why]
    return hows[0], ("in part: " if hows[0] == AS_IT_WAS and hows[1:] else "") + "; ".join(whys)


def _table(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
