"""The normalisations that the ResNorm paper compares."""

from torch import nn

import graphfuse as gf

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
        return gf.FusedResNorm(channels, e=e, gamma=gamma)
    if name == "nodenorm":  # x / sqrt(nstd)
        return gf.FusedResNorm(channels, e=0.5, gamma=0.0, shift=False)

    from torch_geometric.nn import DiffGroupNorm, GraphNorm, PairNorm

    if name == "graphnorm":
        return GraphNorm(channels)
    if name == "diffgroupnorm":
        return DiffGroupNorm(channels, _GROUPS)
    if name == "pairnorm":
        return PairNorm()
    return nn.Sequential(PairNorm(), gf.FusedResNorm(channels, e=e, gamma=gamma))
