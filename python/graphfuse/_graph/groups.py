"""The graphs of a mini-batch: checking `batch`, and the group that each row belongs to."""

import math

import torch
from torch import Tensor

from .._core import checks, compat
from .memo import Memo, memo_for


class Groups:
    """A group may be empty. Back ends keep their orderings of the rows in `memo`."""

    def __init__(self, ids: Tensor | None = None, size: int = 1) -> None:
        self.ids = ids  # int64 [N] in [0, G), any order; None when all rows are one group
        self.size = size  # G
        self.memo = Memo() if ids is None else memo_for(ids)


ONE_GROUP = Groups()
_FEW_GRAPHS = 256  # tables of this many rows cost less than a sort


def graphs_of(x: Tensor, batch: Tensor | None, batch_size: int | None) -> tuple[Tensor | None, int]:
    """`batch` and `batch_size` for the ops, whose tables have a row for each id.

    Ids that may far outnumber the nodes are replaced by their ranks. That needs no wait for a GPU.
    """
    if batch is None:
        return None, 1
    _check_form(x, batch)
    num_nodes = x.shape[-2]
    if batch_size is not None:
        batch_size = checks.count("batch_size", batch_size)
    elif compat.is_recorded():  # the ids cannot be read
        return _ranks(batch).where(batch >= 0, -1), num_nodes
    else:
        batch_size = max(int(batch.max()) + 1, 1) if num_nodes else 0
    if not compat.surely(batch_size > _FEW_GRAPHS) or compat.surely(batch_size <= num_nodes):
        return batch, batch_size
    is_valid = (batch >= 0) & (batch <= min(batch_size - 1, torch.iinfo(batch.dtype).max))
    if not compat.is_traced(batch):
        checks.require(is_valid, _outside(batch_size))
    return _ranks(batch).where(is_valid, -1), num_nodes


def _ranks(batch: Tensor) -> Tensor:
    ids, order = batch.sort()
    is_new = ids > ids.roll(1, 0)  # slices of N - 1 ids would tie an exported program to N > 2
    return order.scatter(0, order, is_new.long().cumsum(0))


def _outside(batch_size: int) -> str:
    return (
        f"batch has an id outside [0, batch_size) with batch_size = {batch_size}; "
        "pass the number of graphs as batch_size, and leave batch unchanged until backward"
    )


def _check_form(x: Tensor, batch: Tensor) -> None:
    if not isinstance(batch, Tensor) or batch.dtype not in checks.INDEX_DTYPES:
        got = batch.dtype if isinstance(batch, Tensor) else type(batch).__name__
        raise TypeError(f"batch must be an int32 or int64 tensor, got {got}")
    if batch.shape != (x.shape[-2],):
        raise ValueError(
            f"batch must have one id for each of the {x.shape[-2]} nodes, "
            f"got shape {list(batch.shape)}" + (f"; {checks.axis_advice(x)}" if x.dim() > 2 else "")
        )
    checks.same_device("batch", batch, "the features", x)


def groups_of(x: Tensor, batch: Tensor | None, batch_size: int) -> Groups:
    """Check the ids in `batch`, and give the rows of x [..., N, D] a group per leading index."""
    copies, num_nodes = math.prod(x.shape[:-2]), x.shape[-2]
    if batch_size >= 2**31:
        raise ValueError(f"batch must name fewer than 2^31 graphs, got {batch_size}; renumber it")
    if batch is None:
        if copies == 1:
            return ONE_GROUP
        return Groups(torch.arange(copies * num_nodes, device=x.device) // num_nodes, copies)

    _check_form(x, batch)
    checks.count("batch_size", batch_size)
    ids = batch.clamp(0, max(batch_size - 1, 0)).long()  # safe even before a device assertion
    checks.require((ids == batch) & (batch_size > 0), _outside(batch_size))
    if copies > 1:
        ids = (torch.arange(copies, device=x.device)[:, None] * batch_size + ids).flatten()
    return Groups(ids.contiguous(), copies * batch_size)
