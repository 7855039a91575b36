"""`AttentionKernels` in Triton.

A tile has R lanes of C columns. A lane is one head of one node, and takes its edges in turn.
`at` is a node's or an edge's id times H, plus the head: the row of a [nodes * H, C] matrix.
"""

from .gradients import backward
from .online_softmax import forward

__all__ = ["backward", "forward"]
