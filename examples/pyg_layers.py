"""A PyG model from drop-in layers, with ResNorm between them, on Zachary's karate club."""

import torch
from torch_geometric.datasets import KarateClub

import graphfuse as gf
from graphfuse.pyg import APPNP, GCNConv  # instead of torch_geometric.nn

torch.manual_seed(0)
dataset = KarateClub()
data = dataset[0]


class Net(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = GCNConv(dataset.num_features, 16)
        self.norm = gf.FusedResNorm(16)
        self.classify = torch.nn.Linear(16, dataset.num_classes)
        self.smooth = APPNP(K=5, alpha=0.1)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.conv(x, edge_index)).relu()
        return self.smooth(self.classify(x), edge_index)


model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-3)
for _ in range(100):
    optimizer.zero_grad()
    out = model(data.x, data.edge_index)  # both layers share one layout of edge_index
    torch.nn.functional.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
    optimizer.step()

with torch.no_grad():
    correct = model.eval()(data.x, data.edge_index).argmax(1) == data.y
accuracy = correct[~data.train_mask].float().mean()
print(f"test accuracy {accuracy:.2f}, from {data.train_mask.sum()} labelled nodes")
