"""Graph classification on DataLoader batches. With `batch`, every statistic is per graph."""

import torch
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import global_max_pool

import graphfuse as gf

torch.manual_seed(0)


def ring(label: int) -> Data:
    """A ring of nodes in two colours, which lie in two runs (0) or take turns (1)."""
    nodes = torch.arange(2 * int(torch.randint(5, 15, ())))
    colors = nodes % 2 if label else nodes * 2 // len(nodes)
    x = nn.functional.one_hot(colors, 4) + 0.1 * torch.randn(len(nodes), 4)
    forward = torch.stack([nodes, nodes.roll(1)])
    return Data(x, torch.cat([forward, forward.flip(0)], dim=1), y=label)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Linear(4, 16)
        self.smooth = gf.FusedGCNPlus(K=3, repulsion=0.1, norm=gf.FusedResNorm(), dropout=0.1)
        self.classify = nn.Linear(16, 2)

    def forward(self, data: Batch) -> torch.Tensor:
        h = self.encode(data.x)
        z = self.smooth(h, data.edge_index, batch=data.batch, batch_size=data.num_graphs)
        return self.classify(global_max_pool(z.relu(), data.batch))


graphs = [ring(i % 2) for i in range(200)]
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(15):
    for data in DataLoader(graphs[:128], batch_size=32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(data), data.y).backward()
        optimizer.step()

test = Batch.from_data_list(graphs[128:])
with torch.no_grad():
    accuracy = (model.eval()(test).argmax(1) == test.y).float().mean()
print(f"test accuracy {accuracy:.2f}")
