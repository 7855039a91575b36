"""Change one line of a working PyG model, and get the same losses."""

import copy

import torch
from torch_geometric.datasets import KarateClub
from torch_geometric.nn import GCN

import graphfuse as gf

data = KarateClub()[0]


def train(model: torch.nn.Module) -> torch.Tensor:
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(100):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(data.x, data.edge_index), data.y)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


torch.manual_seed(0)
model = GCN(data.num_features, hidden_channels=16, num_layers=3, out_channels=4)
before = train(copy.deepcopy(model))
after = train(gf.accelerate(model))  # the one line
print(f"final loss {before[-1]:.4f} with PyG, {after[-1]:.4f} with graphfuse")
print(f"largest difference over {len(after)} steps: {(after - before).abs().max():.1e}")
print(gf.summary(model, data.x, data.edge_index))  # so small a graph is not worth a layout
