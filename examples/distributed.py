"""Train a GCN+ node classifier on a graph that no process holds whole.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

It uses NCCL where each process has a GPU of its own, and gloo on the CPU otherwise.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import graphfuse as gf
from graphfuse.distributed import ShardedGraph

CLASSES, FEATURES = 4, 16


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(
            nn.Linear(FEATURES, 32),
            gf.FusedResNorm(process_group=dist.group.WORLD),
            nn.ReLU(),
            nn.Linear(32, CLASSES),
        )
        self.spread = gf.FusedGCNPlus(K=8, repulsion=0.1)

    def forward(self, x: Tensor, graph: ShardedGraph) -> Tensor:
        return self.spread(self.encode(x), graph)


def read_edges(num_nodes: int, count: int) -> Tensor:
    """Stands in for reading this rank's file of edges. Most join nodes of one class."""
    source, target = torch.randint(num_nodes, (2, count))
    alike = target - target % CLASSES + source % CLASSES
    return torch.stack([source, alike.where(torch.rand(count) < 0.8, target) % num_nodes])


def read_nodes(nodes: slice) -> tuple[Tensor, Tensor]:
    """Stands in for reading a range of features and labels. One node alone says little."""
    labels = torch.arange(nodes.start, nodes.stop) % CLASSES
    return nn.functional.one_hot(labels, FEATURES) + torch.randn(len(labels), FEATURES), labels


def train(num_nodes: int, epochs: int, device: torch.device) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    edges = read_edges(num_nodes, 16 * num_nodes // world_size)
    graph = ShardedGraph(edges.to(device), num_nodes=num_nodes)
    print(graph, flush=True)
    x, labels = (part.to(device) for part in read_nodes(graph.own_nodes))
    is_train = torch.rand(len(x), device=device) < 0.5
    num_train = is_train.sum()
    dist.all_reduce(num_train)

    model = DistributedDataParallel(Classifier().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(epochs):
        optimizer.zero_grad()
        logits = model(x, graph)
        total = nn.functional.cross_entropy(logits[is_train], labels[is_train], reduction="sum")
        # DDP averages over ranks, whose shards differ in size; this makes it a mean over nodes.
        (total * world_size / num_train).backward()
        optimizer.step()

    with torch.no_grad():
        correct = (model.eval()(x, graph).argmax(1) == labels)[~is_train].sum()
    dist.all_reduce(correct)
    if rank == 0:
        print(f"test accuracy {correct / (num_nodes - num_train):.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=20_000)
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start this script with torchrun")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(arguments.nodes, arguments.epochs, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
