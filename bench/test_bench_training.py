"""Whole training epochs after `accelerate`, and peak memory on a large graph."""

import copy
from functools import partial

import torch
from torch import nn
from torch_geometric.nn import APPNP, GAT, GCN, GraphSAGE

import graphfuse as gf
from contenders import TELEPORT, epoch_of, is_finite
from graphfuse._cli import peers
from graphfuse._cli.measure import calls_until_warm, forward_backward
from harness import agreeing_with, cases, on_edge_index, peer, quick

TOPIC = "epochs"


class Appnp(nn.Module):
    def __init__(self, **options):
        super().__init__()
        layers = nn.Linear(128, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 40)
        self.encoder, self.propagation = nn.Sequential(*layers), APPNP(10, TELEPORT, **options)

    def forward(self, x, adjacency):
        return self.propagation(self.encoder(x), adjacency)


MODELS = {
    "APPNP": Appnp,
    "3-layer GCN": partial(GCN, 128, 256, 3, 40, dropout=0.5),
    "3-layer GraphSAGE": partial(GraphSAGE, 128, 256, 3, 40, dropout=0.5),
}


def random_labels(graph, classes):
    return torch.randint(classes, (graph.num_nodes,), device=graph.edge_index.device)


@cases(
    "graph name", ("arxiv", "APPNP"), quick("arxiv", "3-layer GCN"), ("arxiv", "3-layer GraphSAGE")
)
def test_epoch(harness, graph, name):
    """graphfuse starts from the plain model and the plain edge_index."""
    x, labels, edges = graph.randn(128), random_labels(graph, 40), graph.edge_index.clone()
    plain, normalizes = MODELS[name]().to(harness.device), "SAGE" not in name
    fused = gf.accelerate(copy.deepcopy(plain), dropout=True)
    with torch.no_grad():
        check = agreeing_with([fused.eval()(x, edges)])

    def epoch_on(adjacency, **options):
        """The masks differ, so the models are compared with dropout off."""
        model = MODELS[name](**options if normalizes else {}).to(harness.device)
        model.load_state_dict(plain.state_dict())
        with torch.no_grad():
            check([model.eval()(x, adjacency)])
        return epoch_of(model, (x, adjacency), labels)

    ones = x.new_ones(graph.num_edges)
    matrix = graph.matrices[0] if normalizes else peers.csr(*edges.flip(0), ones, len(x))
    # Prepared here, so that a model that disagrees stops the case before any timing.
    on_csr, on_edges = epoch_on(matrix, normalize=False), epoch_on(edges, cached=True)
    harness.compare(
        TOPIC,
        f"{name} epoch, {graph.label}",
        epoch_of(fused, (x, edges), labels),
        [peer("PyG, CSR", lambda: on_csr), on_edge_index(lambda: on_edges)],
        check=is_finite,
        warm_calls=calls_until_warm(256),
        weighs=True,
        charted=True,
    )


@cases("graph", quick("tolokers"))
def test_gat_epoch(harness, graph):
    """Without dropout, so that the two must give the same losses, step by step."""
    x, labels = graph.nodes or (graph.randn(10), random_labels(graph, 2))
    plain = GAT(10, 128, 2, 2, heads=4).to(harness.device)
    ours, theirs = (
        epoch_of(model, (x, graph.edge_index), labels)
        for model in (gf.accelerate(copy.deepcopy(plain)), plain)
    )
    for _ in range(5):
        agreeing_with([theirs()])([ours()])
    case, rivals = f"2-layer GAT epoch, {graph.label}", [on_edge_index(lambda: theirs)]
    warm_calls = calls_until_warm(128)
    harness.compare(
        TOPIC, case, ours, rivals, check=is_finite, warm_calls=warm_calls, weighs=True, charted=True
    )


@cases("graph", "proteins")
def test_memory_at_large_k(harness, graph):
    """The square roots of the degrees are a fixed point of GCN+, which makes a cheap check."""
    roots = (graph.edge_index[1].bincount(minlength=graph.num_nodes) + 1.0).sqrt()
    x, grad = (torch.outer(roots, graph.randn(256)[0]) for _ in "xg")

    def run(K):
        return forward_backward(partial(gf.gcn_plus, graph=graph.fused, K=K), x, grad)

    run(2)
    case = f"GCN+, {graph.label}, D = 256, K = 32"
    harness.weigh(case, partial(run, 32), agreeing_with([x, grad]))


GATV2 = partial(GAT, 8, 128, 3, 112, v2=True, heads=4, norm=gf.FusedResNorm())
LARGE_MODELS = {
    "3-layer GCN": partial(GCN, 8, 256, 3, 112),
    "3-layer GraphSAGE": partial(GraphSAGE, 8, 256, 3, 112),
    "3-layer GATv2 with ResNorm": GATV2,
    "3-layer GATv2 with ResNorm and 8 edge features": partial(GATV2, edge_dim=8),
    # PyG gives the last layer 4 heads of 112, unless a linear map follows it.
    "3 GATv2 layers of 4 x 32 with ResNorm": partial(GATV2, jk="last"),
    "3 GATv2 layers of 4 x 32 with ResNorm and 8 edge features": partial(
        GATV2, jk="last", edge_dim=8
    ),
}


@cases("graph name", *(("proteins", name) for name in LARGE_MODELS))
def test_memory_of_an_epoch(harness, graph, name):
    """The first epoch on a plain edge_index, so the layouts count."""
    graph.forget()
    inputs = [graph.randn(8), graph.edge_index.view(2, -1)]  # a tensor that graphfuse has not seen
    if "edge features" in name:
        inputs += [None, torch.rand(graph.num_edges, 8, device=harness.device)]
    model = gf.accelerate(LARGE_MODELS[name](dropout=0.5), dropout=True).to(harness.device)
    epoch = epoch_of(model, inputs, random_labels(graph, 112))

    def check(loss):
        for result in (loss, *(parameter.grad for parameter in model.parameters())):
            is_finite(result)

    harness.weigh(f"{name}: a first epoch, {graph.label}", epoch, check)
