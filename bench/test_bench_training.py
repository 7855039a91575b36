"""Whole training epochs after `accelerate`, and peak memory on a large graph."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch_geometric.nn import APPNP, GAT, GCN, GraphSAGE

import graphfuse as gf
from contenders import TELEPORT, epoch_of, is_finite
from graphfuse._tools.cli import peers
from graphfuse._tools.cli.measure import calls_until_warm, forward_backward
from harness import agreeing_with, cases, on_edge_index, peer, quick
from sampling import sampled_block, sorted_as_csr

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
    "3-layer GAT": partial(GAT, 128, 128, 3, 40, dropout=0.5, heads=4),
}
EPOCHS = [
    ("arxiv", name, precision) for name in list(MODELS)[1:] for precision in ("float32", "autocast")
]


def random_labels(graph, classes):
    return torch.randint(classes, (graph.num_nodes,), device=graph.edge_index.device)


class Contest:
    """One model's epochs. graphfuse starts from the plain model and the plain edge_index."""

    def __init__(self, harness, name, precision):
        self.harness, self.name, self.autocasts = harness, name, precision == "autocast"
        self.plain = MODELS[name]().to(harness.device)
        self.fused = gf.accelerate(copy.deepcopy(self.plain), dropout=True)

    def logits(self, model, batches):
        """The masks differ, so the models are compared with dropout off."""
        *inputs, _ = next(iter(batches()))
        with torch.no_grad(), torch.autocast(inputs[0].device.type, torch.bfloat16, self.autocasts):
            return model.eval()(*inputs).to(torch.bfloat16 if self.autocasts else torch.float32)

    def compare(self, case, on_edges, on_csr, edge_options, csr_options, dynamic, **facts):
        """`on_edges` and `on_csr` give an epoch's batches. PyG's models take those options."""
        harness, check = self.harness, agreeing_with([self.logits(self.fused, on_edges)])

        def epoch_on(batches, options, compiles=False):
            model = MODELS[self.name](**options).to(harness.device)
            model.load_state_dict(self.plain.state_dict())
            try:
                logits = self.logits(model, batches)
            except RuntimeError as error:
                if not (self.autocasts and batches is on_csr):
                    raise
                pytest.skip(f"under autocast: {str(error)[:60]}")
            if not harness.only_compiles:
                check([logits])
            if compiles:
                torch.compiler.reset()  # or earlier cases would use up the layers' recompilations
                model = harness.compile(model, fullgraph=False, dynamic=dynamic)
            epoch = epoch_of(model, batches, self.autocasts)
            if compiles:
                epoch()
            return epoch

        rivals = [
            peer("PyG, CSR", partial(epoch_on, on_csr, csr_options)),
            peer("PyG, compiled", partial(epoch_on, on_edges, edge_options, compiles=True)),
            on_edge_index(partial(epoch_on, on_edges, edge_options)),
        ]
        case = f"{self.name} {case}{', autocast' * self.autocasts}"
        ours = epoch_of(self.fused, on_edges, self.autocasts)
        harness.compare(TOPIC, case, ours, rivals, check=is_finite, **facts)


@cases("graph name precision", ("arxiv", "APPNP", "float32"), quick(*EPOCHS[0]), *EPOCHS[1:])
def test_epoch(harness, graph, name, precision):
    x, labels, edges = graph.randn(128), random_labels(graph, 40), graph.edge_index.clone()
    if name in ("APPNP", "3-layer GCN"):
        matrix, options = graph.matrices[0], ({"cached": True}, {"normalize": False})
    else:
        matrix, options = peers.csr(*edges.flip(0), x.new_ones(graph.num_edges), len(x)), ({}, {})
    Contest(harness, name, precision).compare(
        f"epoch, {graph.label}",
        lambda: [(x, edges, labels)],
        lambda: [(x, matrix, labels)],
        *options,
        dynamic=False,
        warm_calls=calls_until_warm(256),
        weighs=True,
        charted=precision == "float32",
    )


@cases("graph name precision", *EPOCHS)
def test_mini_batches(harness, graph, name, precision):
    """Each step gets a new tensor of edges, as from a loader. Sampling is not timed."""
    seeds, blocks = 32 if harness.toy else 1024, []
    for _ in range(1 if harness.toy else 4):
        edges, num_nodes, _ = sampled_block(graph, seeds, (15, 10))
        parts = torch.randn(num_nodes, 128), edges, torch.randint(40, (seeds,))
        blocks.append([part.to(harness.device) for part in parts])
    Contest(harness, name, precision).compare(
        f"on {len(blocks)} sampled batches of {seeds:,} seeds, {graph.label}",
        lambda: ((x, edges.clone(), y) for x, edges, y in blocks),
        lambda: ((x, sorted_as_csr(edges, (len(x), len(x))), y) for x, edges, y in blocks),
        {},
        {},
        dynamic=True,
    )


@cases("graph", quick("tolokers"))
def test_gat_epoch(harness, graph):
    """Without dropout, so that the two must give the same losses, step by step."""
    x, labels = graph.nodes or (graph.randn(10), random_labels(graph, 2))
    plain = GAT(10, 128, 2, 2, heads=4).to(harness.device)
    ours, theirs = (
        epoch_of(model, lambda: [(x, graph.edge_index, labels)])
        for model in (gf.accelerate(copy.deepcopy(plain)), plain)
    )
    for _ in range(5):
        agreeing_with([theirs()])([ours()])
    case, rivals = f"2-layer GAT epoch, {graph.label}", [on_edge_index(lambda: theirs)]
    warm_calls = calls_until_warm(128)
    harness.compare(
        TOPIC, case, ours, rivals, check=is_finite, warm_calls=warm_calls, weighs=True, charted=True
    )


@cases("graph v2", ("physics", False), ("physics", True))
def test_five_heads_of_24(harness, graph, v2):
    x, labels = graph.randn(64), random_labels(graph, 5)
    plain = GAT(64, 120, 2, 5, heads=5, v2=v2, jk="last").to(harness.device)
    ours, theirs = (
        epoch_of(model, lambda: [(x, graph.edge_index, labels)])
        for model in (gf.accelerate(copy.deepcopy(plain)), plain)
    )
    agreeing_with([theirs()])([ours()])
    case = f"2-layer GAT{'v2' * v2} epoch, 5 heads of 24, {graph.label}"
    harness.compare(TOPIC, case, ours, [on_edge_index(lambda: theirs)], check=is_finite)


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
    inputs.append(random_labels(graph, 112))
    epoch = epoch_of(model, lambda: [inputs])

    def check(loss):
        for result in (loss, *(parameter.grad for parameter in model.parameters())):
            is_finite(result)

    harness.weigh(f"{name}: a first epoch, {graph.label}", epoch, check)
