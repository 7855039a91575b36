"""spmm alone, in SAGEConv on sampled blocks, and in a whole GraphSAGE."""

import copy
import functools

import pytest
import torch
from torch.nn.functional import embedding_bag
from torch_geometric.nn import GraphSAGE, SAGEConv
from torch_geometric.utils import scatter

import graphfuse as gf
from graphfuse._cli import peers
from graphfuse._cli.measure import forward_backward, relative_error
from harness import AGREEMENT, agreeing_with, epoch_of, peak_of, skip_unless_it_fits
from report import OURS

WIDTH = 128
WARM_CALLS = 20  # a graph gets its fastest layout only once it has been used often
LINEAR_PEERS = (*peers.CPU_METHODS, "PyG edge_index", "DGL")
PEERS = {"sum": LINEAR_PEERS, "mean": LINEAR_PEERS, "max": ("sparse.mm", "PyG edge_index", "DGL")}


def matrices_of(graph, reduce):
    """The matrix and its transpose, with a mean's factors as their values."""
    (source, target), size = graph.edge_index, graph.num_nodes
    values = torch.ones(graph.num_edges, device=source.device)
    if reduce == "mean":
        values /= target.bincount(minlength=size)[target]
    return peers.csr(target, source, values, size), peers.csr(source, target, values, size)


def bag_of(matrix, mode):
    """Without weights, which is the fastest form."""
    offsets, columns = matrix.crow_indices(), matrix.col_indices()
    return lambda x: embedding_bag(columns, x, offsets, mode=mode, include_last_offset=True)


def peer_of(name, graph, reduce):
    (source, target), size = graph.edge_index, graph.num_nodes
    if name == "DGL":
        dgl = pytest.importorskip("dgl")
        built = dgl.graph((source.int(), target.int()), num_nodes=size)
        built.create_formats_()
        is_empty = (built.in_degrees() == 0)[:, None]
        call = functools.partial(getattr(dgl.ops, f"copy_u_{reduce}"), built)
        needs_zeros = reduce == "max" and is_empty.any()  # DGL leaves -inf there
        return (lambda x: call(x).masked_fill(is_empty, 0)) if needs_zeros else call
    if name == "PyG edge_index":
        skip_unless_it_fits(5 * 4 * graph.num_edges * WIDTH, source.device)
        return lambda x: scatter(x.index_select(0, source), target, 0, size, reduce)
    if source.is_cuda and (reduce == "max" or name not in peers.methods(source.device)):
        pytest.skip(f"{name} does not do this on a GPU")
    matrix, transpose = matrices_of(graph, reduce)
    if reduce == "max":
        return lambda x: torch.sparse.mm(matrix, x, "amax")
    forward, backward = (peers.product(one, name) for one in (matrix, transpose))
    if name == "embedding_bag":
        forward = bag_of(matrix, reduce)
        backward = bag_of(transpose, "sum") if reduce == "sum" else backward
    return lambda x: peers.Linear.apply(x, forward, backward)


@functools.lru_cache(maxsize=1)
def prepared(name, reduce, graphs):
    """The graph, the inputs, graphfuse's call, and the result that all must reproduce."""
    torch.manual_seed(0)
    graph = graphs[name]
    # No two values in a column are equal, since the peers differ on ties.
    x = graph.randn(WIDTH).argsort(0) / graph.num_nodes + 0.5
    inputs, built = (x, graph.randn(WIDTH)), gf.Graph(graph.edge_index, num_nodes=graph.num_nodes)
    ours = functools.partial(gf.spmm, built, reduce=reduce)
    for _ in range(1 if graphs.quick else WARM_CALLS):
        forward_backward(ours, *inputs)
    oracle = "PyG edge_index" if x.is_cuda else "sparse.mm"
    return graph, inputs, ours, forward_backward(peer_of(oracle, graph, reduce), *inputs)


@pytest.mark.parametrize(
    ("graph", "reduce", "name"),
    [(g, r, name) for g in ("ddi", "arxiv") for r in PEERS for name in (OURS, *PEERS[r])],
)
def test_spmm(harness, graphs, graph, reduce, name):
    graph, inputs, ours, expected = prepared(graph, reduce, graphs)

    def runs(name):
        call = ours if name == OURS else peer_of(name, graph, reduce)
        return lambda: forward_backward(call, *inputs)

    is_suspect = (name, reduce) == ("DGL", "max")  # DGL 1.1.3 gets it wrong on ogbl-ddi
    if is_suspect and relative_error(runs(name)()[1], expected[1]) > AGREEMENT[torch.float32]:
        pytest.skip(f"DGL's gradient of a maximum is wrong on {graph.label}")
    title = f"spmm, {reduce}, {graph.label}, D = {WIDTH}"
    harness.time_paired(title, name, runs, agreeing_with(expected))


def sampled_block(graph, seeds, fan_outs):
    """As PyG's NeighborLoader gives it: every hop's edges in local ids, and the count of nodes."""
    source, target = graph.edge_index[:, torch.randperm(graph.num_edges)].cpu()
    target, order = target.sort(stable=True)
    source, rank = source[order], torch.arange(len(target)) - torch.searchsorted(target, target)
    nodes = frontier = torch.randperm(graph.num_nodes)[:seeds]
    hops = []
    for fan_out in fan_outs:
        chosen = torch.isin(target, frontier) & (rank < fan_out)
        hops.append(torch.stack([source[chosen], target[chosen]]))
        reached = source[chosen].unique()
        frontier = reached[~torch.isin(reached, nodes)]
        nodes = torch.cat([nodes, frontier])
    local = torch.empty(graph.num_nodes, dtype=torch.int64)
    local[nodes] = torch.arange(len(nodes))
    edges = local[torch.cat(hops, 1)]
    return edges[:, edges[1].argsort(stable=True)], len(nodes), len(nodes) - len(frontier)


@pytest.mark.parametrize("name", [OURS, "PyG edge_index"])
@pytest.mark.parametrize("kind", ["bipartite", "square", "200 edges"])
def test_sage_conv_on_a_fresh_block(harness, graphs, kind, name):
    """A square block also computes the last hop's rows, which have no edges and are never read."""
    torch.manual_seed(0)
    graph, device = graphs["arxiv"], graphs.device
    edges, num_sources, num_targets = sampled_block(graph, 64 if graphs.quick else 1024, (15, 10))
    if kind == "200 edges":
        nodes, edges = edges[:, :200].unique(return_inverse=True)
        num_sources, num_targets = len(nodes), int(edges[1].max()) + 1
    num_targets = num_sources if kind == "square" else num_targets
    edges, plain = edges.to(device), SAGEConv(WIDTH, WIDTH).to(device)
    x, grad = (torch.randn(rows, WIDTH, device=device) for rows in (num_sources, num_targets))

    def runs(name):
        layer = gf.accelerate(copy.deepcopy(plain)) if name == OURS else plain
        leaves = [x.requires_grad_(), *layer.parameters()]

        def run():
            out = layer(x if kind == "square" else (x, x[:num_targets]), edges.clone())
            return out.detach(), *torch.autograd.grad(out, leaves, grad)

        return run

    title = (
        f"SAGEConv, a fresh block of {graph.label} each call, {num_sources:,} sources, "
        f"{num_targets:,} targets, {edges.shape[1]:,} edges, D = {WIDTH}"
    )
    harness.time_paired(title, name, runs, agreeing_with(runs("PyG edge_index")()))


@pytest.mark.parametrize("name", [OURS, "PyG CSR"])
def test_graphsage_epoch(harness, graphs, name):
    torch.manual_seed(0)
    graph = graphs["arxiv"]
    x, plain = graph.randn(WIDTH), GraphSAGE(WIDTH, 256, 3, 40, dropout=0.5).to(graphs.device)
    source, target = graph.edge_index
    matrix = peers.csr(target, source, x.new_ones(graph.num_edges), graph.num_nodes)
    fused = gf.accelerate(copy.deepcopy(plain), dropout=True)
    with torch.no_grad():
        agreeing_with([plain.eval()(x, matrix)])([fused.eval()(x, graph.edge_index)])
    epochs = {
        OURS: epoch_of(fused.train(), x, graph.edge_index, 40),
        "PyG CSR": epoch_of(plain.train(), x, matrix, 40),
    }
    for _ in range(1 if graphs.quick else WARM_CALLS // 3):
        epochs[OURS]()
    harness.time_paired(f"Training epoch, 3-layer GraphSAGE, {graph.label}", name, epochs.get)


def test_graphsage_peak_memory(benchmark, graphs):
    """One epoch, which includes laying out the raw edge_index."""
    graph = graphs["proteins"]
    model = gf.accelerate(GraphSAGE(8, 256, 3, 112, dropout=0.5), dropout=True).to(graphs.device)
    epoch = epoch_of(model, graph.randn(8), graph.edge_index, 112)
    benchmark.group = f"Memory: a 3-layer GraphSAGE epoch, {graph.label}"
    most = benchmark.pedantic(peak_of, (epoch, graphs.device), rounds=1)
    benchmark.extra_info.update(contender=OURS, peak_bytes=most)
