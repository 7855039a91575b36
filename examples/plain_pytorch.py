"""GCN+ with ResNorm in plain PyTorch: find planted communities from noisy features."""

import torch
from torch import nn

import graphfuse as gf

torch.manual_seed(0)
num_nodes, num_classes = 600, 4
labels = torch.arange(num_nodes) % num_classes
chance = torch.where(labels[:, None] == labels, 0.04, 0.002)
linked = (torch.rand(num_nodes, num_nodes) < chance).triu(1)
edge_index = (linked | linked.T).nonzero().T
x = torch.randn(num_nodes, 16) + 1.5 * nn.functional.one_hot(labels, 16)
train, test = slice(0, 100), slice(100, None)

graph = gf.Graph(edge_index, num_nodes=num_nodes)  # checked and laid out once


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.5))
        self.smooth = gf.FusedGCNPlus(K=10, alpha=9.0, repulsion=0.1, norm=gf.FusedResNorm())
        self.classify = nn.Linear(32, num_classes)

    def forward(self, x: torch.Tensor, graph: gf.Graph) -> torch.Tensor:
        return self.classify(self.smooth(self.encode(x), graph))


model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(60):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x, graph)[train], labels[train]).backward()
    optimizer.step()

with torch.no_grad():
    accuracy = (model.eval()(x, graph).argmax(1) == labels)[test].float().mean()
print(f"test accuracy {accuracy:.2f}, on the {gf.backend_for(x)!r} back end")
