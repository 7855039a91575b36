"""TorchScript's view of an attention layer, whose result has a type that its arguments choose.

PyG declares overloads of `forward` for that, but torch finds them only in PyG's own class.
"""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, PairTensor, Size, SparseTensor

from ._base import FusedLayer

_OVERLOADS = {"forward": ["_alone", "_with_index", "_with_matrix"]}
WithIndex = tuple[Tensor, tuple[Tensor, Tensor]]
WithMatrix = tuple[Tensor, SparseTensor]


class Overloaded(FusedLayer):
    """For `forward(x, edge_index, edge_attr, return_attention_weights)`."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        is_ours = cls.forward.__module__.startswith("graphfuse.")  # and not a subclass's own
        cls.__overloads__ = _OVERLOADS if is_ours else {}

    @property
    def _script_overloads(self) -> None:
        """Scripting compiles every property, and so these. Exported, they would affect tracing."""
        self._alone  # noqa: B018
        self._with_index  # noqa: B018
        self._with_matrix  # noqa: B018

    def _alone(
        self,
        x: Tensor | PairTensor,
        edge_index: Adj,
        edge_attr: OptTensor = None,
        return_attention_weights: None = None,
    ) -> Tensor:
        return _as_alone(self._pyg_forward(x, edge_index, edge_attr))

    def _with_index(
        self,
        x: Tensor | PairTensor,
        edge_index: Tensor,
        edge_attr: OptTensor = None,
        return_attention_weights: bool = True,
    ) -> WithIndex:
        return _as_with_index(self._pyg_forward(x, edge_index, edge_attr, True))

    def _with_matrix(
        self,
        x: Tensor | PairTensor,
        edge_index: SparseTensor,
        edge_attr: OptTensor = None,
        return_attention_weights: bool = True,
    ) -> WithMatrix:
        return _as_with_matrix(self._pyg_forward(x, edge_index, edge_attr, True))


class OverloadedWithSize(Overloaded):
    """For `forward(x, edge_index, edge_attr, size, return_attention_weights)`."""

    def _alone(  # type: ignore[override]
        self,
        x: Tensor | OptPairTensor,
        edge_index: Adj,
        edge_attr: OptTensor = None,
        size: Size = None,
        return_attention_weights: None = None,
    ) -> Tensor:
        return _as_alone(self._pyg_forward(x, edge_index, edge_attr, size))

    def _with_index(  # type: ignore[override]
        self,
        x: Tensor | OptPairTensor,
        edge_index: Tensor,
        edge_attr: OptTensor = None,
        size: Size = None,
        return_attention_weights: bool = True,
    ) -> WithIndex:
        return _as_with_index(self._pyg_forward(x, edge_index, edge_attr, size, True))

    def _with_matrix(  # type: ignore[override]
        self,
        x: Tensor | OptPairTensor,
        edge_index: SparseTensor,
        edge_attr: OptTensor = None,
        size: Size = None,
        return_attention_weights: bool = True,
    ) -> WithMatrix:
        return _as_with_matrix(self._pyg_forward(x, edge_index, edge_attr, size, True))


def _as_alone(result: Any) -> Tensor:
    assert isinstance(result, Tensor)
    return result


def _as_with_index(result: Any) -> WithIndex:
    assert torch.jit.isinstance(result, WithIndex)
    return result


def _as_with_matrix(result: Any) -> WithMatrix:
    assert torch.jit.isinstance(result, WithMatrix)
    return result
