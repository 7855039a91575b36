"""A DGL graph goes wherever an edge_index does. Here FusedGCNPlus stands in for APPNPConv."""

import dgl
import torch
from dgl.nn import APPNPConv

import graphfuse as gf

torch.manual_seed(0)
source, target = torch.randint(100, (2, 400))
g = dgl.graph((torch.cat([source, target]), torch.cat([target, source])), num_nodes=100)
g = g.remove_self_loop().add_self_loop()
h = torch.randn(100, 8)

# APPNPConv adds no loops, and its alpha is the teleport probability 1 / (1 + 9). It scales a
# source by its out-degree where graphfuse uses the in-degree, so they agree on undirected graphs.
graph = gf.Graph(g, self_loops=False)
ours = gf.FusedGCNPlus(K=10, alpha=9.0)(h, graph)
theirs = APPNPConv(k=10, alpha=0.1)(g, h)
print(f"largest difference from APPNPConv: {(ours - theirs).abs().max():.1e}")
