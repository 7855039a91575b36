"""The graphs of a mini-batch: checking `batch`, and the group that each row belongs to."""

import math
from collections.abc import Hashable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .. import _checks, _torch
from .memo import Memo, memo_for


class Groups:
    """A group may be empty. Back ends keep their orderings of the rows in `memo`."""

    def __init__(self, ids: Tensor | None = None, size: int = 1, batch: Tensor | None = None):
        self.ids = ids  # int64 [N] in [0, G), any order; None when all rows are one group
        self.size = size  # G
        self.batch = batch  # held, so that its `id` cannot pass to another tensor
        self.memo = Memo() if ids is None else memo_for(ids)


ONE_GROUP = Groups()
# Autograd holds a call's Groups until its backward, so the layers of one training step share them.
_in_use: WeakValueDictionary[Hashable, Groups] = WeakValueDictionary()


def count_graphs(x: Tensor, batch: Tensor | None, batch_size: int | None) -> int:
    """Check the form of `batch`, and return the number of graphs."""
    if batch is None:
        return 1
    if not isinstance(batch, Tensor) or batch.dtype not in _checks.INDEX_DTYPES:
        got = batch.dtype if isinstance(batch, Tensor) else type(batch).__name__
        raise TypeError(f"batch must be an int32 or int64 tensor, got {got}")
    if batch.shape != (x.shape[-2],):
        raise ValueError(
            f"batch must have one id for each of the {x.shape[-2]} nodes, "
            f"got shape {list(batch.shape)}"
        )
    _checks.same_device("batch", batch, "the features", x)
    if batch_size is not None:
        return _checks.count("batch_size", batch_size)
    if torch.compiler.is_compiling() or len(batch) == 0:
        return x.shape[-2]  # the ids cannot be read while tracing, so allow a graph per node
    return max(int(batch.max()) + 1, 1)


def groups_of(x: Tensor, batch: Tensor | None, batch_size: int) -> Groups:
    """Check the ids in `batch`, and give the rows of x [..., N, D] a group per leading index."""
    copies, num_nodes = math.prod(x.shape[:-2]), x.shape[-2]
    if batch_size >= 2**31:
        raise ValueError(f"batch must name fewer than 2^31 graphs, got {batch_size}; renumber it")
    if batch is None:
        if copies == 1:
            return ONE_GROUP
        return Groups(torch.arange(copies * num_nodes, device=x.device) // num_nodes, copies)

    count_graphs(x, batch, batch_size)
    version = _torch.version_of(batch)
    key = (id(batch), version, batch_size, copies, _torch.stream_of(batch.device))
    groups = None if version is None else _in_use.get(key)
    ids = None if groups is None else groups.ids
    if groups is None or ids is None or not (batch.is_cuda or ids[:num_nodes].equal(batch)):
        ids = batch.clamp(0, max(batch_size - 1, 0)).long()  # safe even before a device assertion
        if copies > 1:
            ids = (torch.arange(copies, device=x.device)[:, None] * batch_size + ids).flatten()
        groups = _in_use[key] = Groups(ids.contiguous(), copies * batch_size, batch)
    _checks.require(
        (ids[:num_nodes] == batch) & (batch_size > 0),
        f"batch has an id outside [0, batch_size) with batch_size = {batch_size}; "
        "pass the number of graphs as batch_size, and leave batch unchanged until backward",
    )
    return groups
