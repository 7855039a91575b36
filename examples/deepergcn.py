"""DeeperGCN with ResNorm, full-batch, in the memory of its node features.

`python examples/deepergcn.py` trains on a small graph. The same model takes ogbn-proteins whole.
"""

import torch
from torch import Tensor, nn
from torch_geometric.nn import DeepGCNLayer, GENConv

import graphfuse as gf


class DeeperGCN(nn.Module):
    def __init__(self, layers: int, classes: int, width: int = 64, checkpoints: bool = False):
        super().__init__()
        self.encoder, self.head = nn.Linear(8, width), nn.Linear(width, classes)
        self.layers = nn.ModuleList(
            DeepGCNLayer(
                # Each layer encodes the 8 edge features itself, so no encoding is ever stored.
                GENConv(width, width, learn_t=True, norm="layer", edge_dim=8),
                # In LayerNorm's place, since the default e and gamma barely limit a row's scale.
                gf.FusedResNorm(e=1, gamma=0),
                nn.ReLU(),
                dropout=0.1,
                ckpt_grad=checkpoints,
            )
            for _ in range(layers)
        )

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        first, *others = self.layers
        x = first.conv(self.encoder(x), edge_index, edge_attr)
        for layer in others:
            x = layer(x, edge_index, edge_attr)
        return self.head(first.act(first.norm(x)))


if __name__ == "__main__":
    # As in ogbn-proteins, a node's features are the mean of its edges', and it has several labels.
    torch.manual_seed(0)
    edge_index, edge_attr = torch.randint(2000, (2, 60_000)), torch.rand(60_000, 8)
    x = gf.aggregate(edge_index, lambda x_j, x_i, e: e, "mean", edge=edge_attr)
    scores = gf.spmm(edge_index, x, "mean") + x / 4
    labels = (scores > scores.median(0).values).float()

    model = gf.accelerate(DeeperGCN(layers=3, classes=8), dropout=True)  # the one line
    print(summary := gf.summary(model, x, edge_index, edge_attr))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(40):
        optimizer.zero_grad()
        logits = model((x - x.mean()) / x.std(), edge_index, edge_attr)
        nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()
    accuracy = ((logits > 0) == labels).float().mean()
    print(f"training accuracy {accuracy:.1%}")
