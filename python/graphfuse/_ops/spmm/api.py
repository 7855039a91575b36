"""`spmm`."""

from torch import Tensor

from ..._core import backends, checks, compat
from ..._core.public import leaf, public
from ..._graph import intake
from ..._graph.formats import MAX_COUNT
from ..._graph.structure import Edges
from ..across_ranks import Sharded
from . import op, spec

_NAMES = ("x", "num_targets")
# With the other names that PyG, torch_sparse and torch.sparse.mm have for them.
_REDUCTIONS = {name: name for name in ("sum", "mean", "max", "min")}
_REDUCTIONS |= {"add": "sum", "amax": "max", "amin": "min"}


@public()
@leaf
def spmm(
    adjacency: object,
    x: Tensor,
    reduce: str = "sum",
    *,
    edge_weight: Tensor | None = None,
    num_targets: int | None = None,
) -> Tensor:
    """out_i = reduce(w_ij * x_j) over the edges j -> i, or zeros if i has none.

    The edges are used as given: no loops are added, and nothing is normalised.

    Args:
        adjacency: a Graph, or anything that Graph accepts, with S sources and T targets. Gradients
            reach a sparse matrix's values. For a sum or a mean, also a ShardedGraph.
        x: [S, D] or [S, H, C]. The result is [T, D] or [T, H, C].
        reduce: "sum", "mean", "max" or "min". The mean divides by the count of edges. Tied maxima
            share the gradient equally.
        edge_weight: [E], or [E, H] with heads, if `adjacency` has no weights. Gradients reach it.
        num_targets: T, if `adjacency` does not state it. By default S.

    >>> x = torch.tensor([[1.0], [5.0], [3.0]])
    >>> gf.spmm(torch.tensor([[0, 1, 2], [0, 0, 1]]), x, "max", num_targets=2).flatten()
    tensor([5., 3.])
    """
    if isinstance(x, Tensor) and (x.dim() not in (2, 3) or 0 in x.shape[1:]):
        raise ValueError(
            f"x must have shape [S, D] or [S, H, C], with a row for each source and D >= 1, got "
            f"{list(x.shape)}; give a single feature as [S, 1]"
        )
    checks.features("x", x)
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be 'sum', 'mean', 'max' or 'min', got {reduce!r}")
    reduce = _REDUCTIONS[reduce]
    if isinstance(adjacency, Sharded) and not backends.is_reference():
        out = adjacency._spmm(x.flatten(1), reduce, edge_weight, num_targets)
    else:
        need = intake.Need(x.shape[0], _checked_count(num_targets), _NAMES)
        edges = intake.edges_for(x, adjacency, need, edge_weight)
        is_rw = reduce == "mean" and edges.weight is None  # then the result is that of "rw"
        intake.options_of(adjacency).check_unused("spmm", "rw" if is_rw else None)
        out = apply(x, edges, reduce, states_targets=num_targets is not None)
    return out if x.dim() == 2 else out.view(-1, *x.shape[1:])


def _checked_count(num_targets: int | None) -> int | None:
    if num_targets is None:
        return None
    if compat.surely((count := checks.count("num_targets", num_targets)) > MAX_COUNT):
        raise ValueError(f"num_targets must be below 2^31, got {count}")
    return count


@compat.untraced_on_old_torch
def apply(x: Tensor, edges: Edges, reduce: str, *, states_targets: bool) -> Tensor:
    """[T, D] for checked arguments. Unless the call `states_targets`, T = S may vary with S."""
    (pairs, weight, size, layout, _), x = edges, x if x.dim() == 2 else x.flatten(1)
    assert size is not None
    if (backend := backends.name_for(x.device)) == backends.REFERENCE:
        return spec.formula(x, pairs, weight, size[1], reduce)
    num_targets = size[1] if states_targets or size[1] != x.shape[0] else None
    keep = reduce in spec.SIGNS and compat.tracks_gradients(x, weight)
    return op.spmm(op.Arguments(x, num_targets, keep, weight, pairs, reduce, backend), layout)[0]
