"""The normalisations that the ResNorm paper compares."""

from torch import Tensor, nn

import graphfuse as gf

from .._graph.formats import Batch, is_a

NORMS = (
    "none",
    "resnorm",
    "nodenorm",
    "pairnorm",
    "graphnorm",
    "diffgroupnorm",
    "pairnorm-resnorm",
)

# The DiffGroupNorm paper's choice for Cora and CiteSeer; the ResNorm paper gives none.
_GROUPS = 10


def make_norm(name: str, channels: int, e: float, gamma: float) -> nn.Module:
    if name not in NORMS:
        raise ValueError(f"norm must be one of {', '.join(NORMS)}; got {name!r}")
    if name == "none":
        return nn.Identity()
    if name == "resnorm":
        return gf.FusedResNorm(channels, e=e, gamma=gamma, node_dim=-2)
    if name == "nodenorm":  # x / sqrt(nstd)
        return gf.FusedResNorm(channels, e=0.5, gamma=0.0, shift=False, node_dim=-2)

    from torch_geometric.nn import DiffGroupNorm, GraphNorm, PairNorm

    if name == "graphnorm":
        return GraphNorm(channels)
    if name == "diffgroupnorm":
        return DiffGroupNorm(channels, _GROUPS)
    if name == "pairnorm":
        return PairNorm()
    return nn.Sequential(PairNorm(), gf.FusedResNorm(channels, e=e, gamma=gamma, node_dim=-2))


def normalize(norm: nn.Module, x: Tensor, batch: Batch | None) -> Tensor:
    """Each graph of a batch on its own, for the norms whose statistics are those of a graph."""
    if batch is None:
        return norm(x)
    if isinstance(norm, nn.Sequential):
        for part in norm:
            x = normalize(part, x, batch)
        return x
    of_pyg = any(is_a(norm, "torch_geometric.nn", name) for name in ("PairNorm", "GraphNorm"))
    return norm(x, *batch) if of_pyg or isinstance(norm, gf.FusedResNorm) else norm(x)
