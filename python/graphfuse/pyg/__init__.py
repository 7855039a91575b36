"""Drop-in PyG layers: PyG's constructors, `state_dict` keys and results, on the fused kernels.

Each also takes a `graphfuse.Graph` in place of `edge_index`. Its own normalisation then holds.
"""

try:
    import torch_geometric  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch_geometric":
        raise
    raise ModuleNotFoundError(
        "graphfuse.pyg and graphfuse.accelerate need PyG; run `pip install torch-geometric`",
        name=error.name,
    ) from error

from ._gcn import APPNP, GCN2Conv, GCNConv, LGConv
from ._sgc import SGConv, SSGConv

__all__ = ["APPNP", "GCN2Conv", "GCNConv", "LGConv", "SGConv", "SSGConv"]
