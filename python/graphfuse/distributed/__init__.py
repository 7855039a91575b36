"""Graphs and statistics spread over the ranks of a torch.distributed process group.

`ShardedGraph` is here; the other entry point is `graphfuse.FusedResNorm(process_group=...)`.
"""

from ._graph import ShardedGraph

__all__ = ["ShardedGraph"]
