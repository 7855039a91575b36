"""What keeps a call off the fused path. Each `in_` function gives a reason, or None."""

from collections.abc import Collection
from types import MethodType

import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, Size, SparseTensor

from .._core import checks, compat

# The methods that PyG generates for a class, and the stages that each of them calls.
STAGES: dict[str, tuple[str, ...]] = {
    "propagate": ("message", "aggregate", "message_and_aggregate", "update")
}
EDGE_STAGES = {"edge_updater": ("edge_update",)}
_HOOKS = tuple(
    f"_{stage}_forward_{kind}"
    for stage in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
)
_AGGREGATIONS = {
    "sum": pyg.SumAggregation,
    "mean": pyg.MeanAggregation,
    "max": pyg.MaxAggregation,
    "min": pyg.MinAggregation,
}
# By a layer's `aggr`, which for a module is its repr.
REDUCTIONS = {
    aggr: name for name, kind in _AGGREGATIONS.items() for aggr in (name, f"{kind.__name__}()")
} | {"add": "sum"}
TOO_SMALL = "the graph is too small to gain"
_NARROW_IDS = (torch.uint8, torch.int8, torch.int16)  # adding loops widens them in PyG
_MATRIX_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def reduction(layer: pyg.MessagePassing) -> str | None:
    """PyG reduces an edge_index with `aggr_module`, but a matrix by the name in `aggr`."""
    name = REDUCTIONS.get(layer.aggr) if isinstance(layer.aggr, str) else None
    return name if name and type(layer.aggr_module) is _AGGREGATIONS[name] else None


def is_watched(module: nn.Module) -> bool:
    """Whether a hook or a replaced `forward` would miss the call if `module` were bypassed."""
    return compat.has_hooks(module) or "forward" in module.__dict__


def is_matrix(adjacency: Adj) -> bool:
    if isinstance(adjacency, Tensor):
        return adjacency.layout != torch.strided
    return isinstance(adjacency, SparseTensor)


def ends(x: Tensor | OptPairTensor) -> OptPairTensor:
    """The features of the sources, and any of the targets."""
    return (x[0], x[1]) if isinstance(x, (tuple, list)) and len(x) == 2 else (x, x)


def stated_size(adjacency: Adj, size: Size) -> tuple[int | None, int | None]:
    """The numbers of sources and targets, or None. To PyG, an adjacency's own hold over `size`."""
    if isinstance(adjacency, EdgeIndex):
        return adjacency.sparse_size()
    if is_matrix(adjacency):
        return adjacency.size(1), adjacency.size(0)
    return (None, None) if size is None else (size[0], size[1])


def in_hooks(layer: pyg.MessagePassing) -> str | None:
    """Who expects to see the message on each edge."""
    if layer.explain:
        return "an explainer is attached"
    for hooks in _HOOKS:  # loops, since generators would show in the time of a small call
        if len(getattr(layer, hooks)):
            return "it has message-passing hooks"
    return None


def in_layer(layer: pyg.MessagePassing, reductions: Collection[str]) -> str | None:
    """What calls for per-edge messages, whatever the input."""
    members = layer.__dict__
    if reason := in_hooks(layer):
        return reason
    if reduction(layer) not in reductions:
        return f"aggr is {layer.aggr!r}"
    if is_watched(layer.aggr_module):
        return "its aggregation has hooks"
    for caller, stages in layer._stages.items():
        for stage in stages:
            if stage in members or layer._has_own_stage:
                return "a stage of its message passing is overridden"
        if caller in members and not _is_pygs(getattr(layer, caller)):  # explainers leave PyG's
            return f"its {caller} is overridden"
    return None


def _is_pygs(method: object) -> bool:
    # Through `__func__`, since torch 2.11 cannot compile a bound method's `__module__`.
    module = method.__func__.__module__ if isinstance(method, MethodType) else ""
    return module.startswith("torch_geometric.")


def in_features(x: Tensor, node_dim: int) -> str | None:
    is_dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    if not (is_dense and x.dtype in checks.FEATURE_DTYPES and x.dim() >= 2 and x.shape[-1]):
        return "x is not a dense floating-point tensor [..., N, D] with D >= 1"
    return None if node_dim == -2 or node_dim == x.dim() - 2 else f"node_dim is {node_dim}"


def in_graph(adjacency: Adj, weight: OptTensor) -> str | None:
    """A graph that PyG may take and the kernels cannot. If neither can, our error is raised."""
    if isinstance(adjacency, SparseTensor):
        weight = adjacency.storage.value()
    elif is_matrix(adjacency):
        is_plain = adjacency.layout in _MATRIX_LAYOUTS and not adjacency.dense_dim()
        is_real = is_plain and adjacency.dim() == 2 and not adjacency.is_complex()
        return None if is_real else "the adjacency is not a real COO, CSR or CSC matrix"
    elif isinstance(adjacency, Tensor) and adjacency.dtype in _NARROW_IDS:
        return "edge_index has fewer than 32 bits"
    if not isinstance(weight, Tensor):
        return "edge_weight is being traced" if isinstance(weight, torch.fx.Proxy) else None
    if weight.is_complex() or weight.layout != torch.strided:
        return "edge_weight is not dense and real"
    is_column = weight.dim() > 0 and weight.shape[1:] in ((), (1,))
    is_index = isinstance(adjacency, Tensor) and adjacency.dim() == 2
    if not is_column or (is_index and weight.shape[0] == 1 and adjacency.shape[1] != 1):
        return "edge_weight is broadcast"
    return None


def in_size(x: Tensor, adjacency: Adj) -> str | None:
    """For layers that need a square graph."""
    sizes: tuple[int | None, ...] = ()
    if isinstance(adjacency, EdgeIndex):
        sizes = adjacency.sparse_size()
    elif is_matrix(adjacency):
        sizes = (adjacency.size(0), adjacency.size(1))
    if any(size is not None and size != x.shape[-2] for size in sizes):
        return "the adjacency is not [N, N]"
    return None


def in_ends(
    layer: pyg.MessagePassing, x: Tensor, target: OptTensor, adjacency: Adj, size: Size
) -> str | None:
    """For layers that take bipartite input."""
    if not (target is None or (isinstance(target, Tensor) and target.dim() == x.dim())):
        return "the features of sources and targets differ in rank"
    if layer.flow != "source_to_target" and (target is not x or size is not None):
        return f"flow is {layer.flow!r} in a bipartite graph"
    if size is None and type(adjacency) is Tensor and adjacency.layout == torch.strided:
        return None  # the usual call, which nothing below concerns
    num_sources, num_targets = stated_size(adjacency, size)
    if num_sources is not None and num_sources != x.shape[-2]:
        return "the size does not fit x"
    if num_targets is not None and target is not None and num_targets != target.shape[-2]:
        return "the size does not fit x"
    if num_targets is None and target is None and isinstance(adjacency, EdgeIndex):
        return "the number of targets is unknown"
    return None


def in_signs(adjacency: Adj, weight: OptTensor) -> str | None:
    """Negative degrees, which the kernels refuse on the CPU and PyG turns into NaN."""
    if isinstance(adjacency, SparseTensor):
        weight = adjacency.storage.value()
    elif is_matrix(adjacency):
        is_coo = adjacency.layout == torch.sparse_coo
        weight = compat.stored_values(adjacency) if is_coo else adjacency.values()
    if not isinstance(weight, Tensor) or compat.is_traced(weight) or compat.has_own_ops(weight):
        return None
    return "a weight is negative" if weight.is_cpu and (weight < 0).any() else None


def is_observed(x: Tensor, weight: OptTensor) -> bool:
    """Whether something follows this call that knows PyG's ops and modules, but maybe not ours."""
    if torch.compiler.is_compiling():
        return compat.has_global_hooks() or compat.is_exporting_onnx()
    if compat.has_global_hooks() or torch.jit.is_tracing() or compat.is_transformed():
        return True
    return compat.has_own_ops(x) or (weight is not None and compat.has_own_ops(weight))
