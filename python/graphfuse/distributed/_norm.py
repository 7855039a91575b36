"""What FusedResNorm does with a process_group."""

from __future__ import annotations

from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from .. import _calls
from .._graph.view import GraphView
from .._primitives import NormOptions
from . import _autograd
from ._graph import ShardedGraph
from ._ranks import Ranks


class NormGroup:
    """The ranks that share one set of statistics."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.ranks = Ranks(group)

    def resnorm(
        self,
        x: Tensor,
        options: NormOptions,
        batch: Tensor | None,
        batch_size: int,
        *,
        fixed: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """`_calls.resnorm` over the rows of all ranks."""
        if batch is not None:
            raise ValueError(
                "process_group makes the rows of all ranks one graph, but batch asks for "
                "statistics per graph; graphs that each lie on one rank need no process_group"
            )
        if fixed is not None or 0 in x.shape[:-2]:  # there are no statistics to share
            return _calls.resnorm(x, options, None, batch_size, fixed=fixed)
        return _autograd.resnorm(x, options, self.ranks)

    def check_graph(self, graph: GraphView | _calls.Sharded, every_step: bool) -> None:
        """Check that FusedGCNPlus can honour this group on `graph`."""
        if isinstance(graph, ShardedGraph):
            ours, theirs = self.ranks.members(), graph._shard.ranks.members()
            if ours != theirs:
                raise ValueError(
                    f"the norm's process_group has the ranks {ours}, but the ShardedGraph is "
                    f"spread over {theirs}; without process_group the norm covers the whole graph"
                )
        elif every_step:
            raise ValueError(
                "every_step=True with a norm that has a process_group needs a ShardedGraph; "
                "build one, or drop one of the two"
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> NormGroup:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a FusedResNorm with a process_group cannot be pickled, as the group exists only in "
            "this run; save the model's state_dict(), or set process_group = None first"
        )
