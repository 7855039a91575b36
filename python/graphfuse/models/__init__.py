"""Node classifiers from the ResNorm and GCN+ papers.

Every model is called as ``model(x, graph)`` and returns logits. ``x`` is dense, torch-sparse or
`SparseFeatures`; ``graph`` is an ``edge_index`` or, to lay it out only once, the result of
``model.build_graph(edge_index, num_nodes)``. A Graph that names other options than the model's is
refused, but GCN and GCNStar take the Graph's. A batch of graphs is normalised graph by graph.
PairNorm, GraphNorm and DiffGroupNorm need PyG.
"""

from ._attention import Attention as Attention  # pickles name it here
from ._base import NodeClassifier
from ._decoupled import APPNP, GCNPlus
from ._features import SparseFeatures
from ._features import _Rows as _Rows  # likewise
from ._norms import NORMS
from ._stacked import GCN, GATv2, GCNStar, GraphSAGE

__all__ = [
    "APPNP",
    "GCN",
    "NORMS",
    "GATv2",
    "GCNPlus",
    "GCNStar",
    "GraphSAGE",
    "NodeClassifier",
    "SparseFeatures",
]
