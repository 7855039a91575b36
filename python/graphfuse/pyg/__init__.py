"""Drop-in PyG layers: PyG's constructors, `state_dict` keys and results, on the fused kernels.

Each also takes a `graphfuse.Graph` in place of `edge_index`.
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

from ._aggregating import GINConv, GraphConv, SAGEConv
from ._attention import GATConv, GATv2Conv, TransformerConv
from ._captured import CapturedLayer, CapturedSoftmax  # noqa: F401  (pickles look for them here)
from ._chebyshev import ChebConv
from ._gcn import APPNP, GCN2Conv, GCNConv, LGConv
from ._hops import MixHopConv, TAGConv
from ._sgc import SGConv, SSGConv

__all__ = [
    "APPNP",
    "ChebConv",
    "GATConv",
    "GATv2Conv",
    "GCN2Conv",
    "GCNConv",
    "GINConv",
    "GraphConv",
    "LGConv",
    "MixHopConv",
    "SAGEConv",
    "SGConv",
    "SSGConv",
    "TAGConv",
    "TransformerConv",
]
