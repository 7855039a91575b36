"""A DGL attention model on sampled blocks. A block is a rectangular graph, and goes in as it is."""

import dgl
import torch
from dgl.nn import GATConv
from torch import nn

import graphfuse as gf

torch.manual_seed(0)
dgl.seed(0)

# Nodes of three classes have noisy features, and neighbours of their own class.
labels = torch.arange(600) % 3
x = nn.functional.one_hot(labels, 8) + torch.randn(600, 8)
source = torch.randint(600, (9000,))
g = dgl.graph((source, (source + 3 * torch.randint(1, 200, (9000,))) % 600)).add_self_loop()


class FusedGATConv(GATConv):
    """DGL's layer, with its parameters, less the residual and the activation."""

    def forward(self, block: dgl.DGLGraph, h: torch.Tensor) -> torch.Tensor:
        value = self.fc(self.feat_drop(h)).unflatten(1, self.attn_l.shape[1:])  # [S, H, C]
        own = value[: block.num_dst_nodes()]  # a block's targets are its first sources
        scores = (value * self.attn_l).sum(-1), (own * self.attn_r).sum(-1)
        out = gf.gat(value, *scores, block, dropout=self.attn_drop.p if self.training else 0.0)
        return out + self.bias.view(value.shape[1:])


class GAT(nn.Module):
    def __init__(self, layer: type[GATConv]) -> None:
        super().__init__()
        self.first, self.last = layer(8, 8, 4, attn_drop=0.1), layer(32, 3, 1, attn_drop=0.1)

    def forward(self, blocks: list[dgl.DGLGraph], h: torch.Tensor) -> torch.Tensor:
        h = nn.functional.elu(self.first(blocks[0], h).flatten(1))
        return self.last(blocks[1], h).flatten(1)


sampler = dgl.dataloading.NeighborSampler([8, 8])
model = GAT(FusedGATConv)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(4):
    for batch in torch.randperm(400).split(100):
        inputs, outputs, blocks = sampler.sample(g, batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(blocks, x[inputs]), labels[outputs]).backward()
        optimizer.step()

unfused = GAT(GATConv)
unfused.load_state_dict(model.state_dict())
inputs, outputs, blocks = sampler.sample(g, torch.arange(400, 600))
with torch.no_grad():
    ours, theirs = model.eval()(blocks, x[inputs]), unfused.eval()(blocks, x[inputs])
accuracy = (ours.argmax(1) == labels[outputs]).float().mean()
print(f"test accuracy {accuracy:.2f}")
print(f"largest difference from DGL's GATConv: {(ours - theirs).abs().max():.1e}")
