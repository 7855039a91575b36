"""spmm alone, and in SAGEConv on sampled blocks."""

import copy
from functools import partial

import pytest
import torch
from torch.nn.functional import embedding_bag
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import scatter

import graphfuse as gf
from contenders import dgl_graph
from graphfuse._tools.cli import peers
from graphfuse._tools.cli.measure import calls_until_warm, forward_backward, relative_error
from harness import cases, on_edge_index, peer, quick
from sampling import sampled_block, sorted_as_csr
from weighing import skip_unless_it_fits

TOPIC = "aggregation"
WIDTH = 128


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


def by_torch(method, graph, reduce):
    matrix, transpose = matrices_of(graph, reduce)
    if reduce == "max":
        if method == "embedding_bag":
            return bag_of(matrix, "max")
        if matrix.is_cuda:
            pytest.skip("has no maximum on a GPU")
        return lambda x: torch.sparse.mm(matrix, x, "amax")
    forward, backward = (peers.product(one, method) for one in (matrix, transpose))
    if method == "embedding_bag":
        forward = bag_of(matrix, reduce)
        backward = bag_of(transpose, "sum") if reduce == "sum" else backward
    return lambda x: peers.Linear.apply(x, forward, backward)


def by_dgl(graph, reduce):
    built = dgl_graph(graph.edge_index, graph.num_nodes)
    is_empty = (built.in_degrees() == 0)[:, None]
    call = partial(getattr(pytest.importorskip("dgl").ops, f"copy_u_{reduce}"), built)
    needs_zeros = reduce == "max" and is_empty.any()  # DGL leaves -inf there
    return (lambda x: call(x).masked_fill(is_empty, 0)) if needs_zeros else call


def by_pyg(graph, reduce):
    source, target = graph.edge_index
    skip_unless_it_fits(5 * 4 * graph.num_edges * WIDTH, source.device)
    return lambda x: scatter(x.index_select(0, source), target, 0, graph.num_nodes, reduce)


@cases(
    "graph reduce",
    ("ddi", "sum"),
    ("ddi", "mean"),
    ("ddi", "max"),
    ("arxiv", "sum"),
    quick("arxiv", "mean"),
    quick("arxiv", "max"),
)
def test_spmm(harness, graph, reduce):
    # No two values in a column are equal, since the peers differ on ties.
    x, grad = graph.randn(WIDTH).argsort(0) / graph.num_nodes + 0.5, graph.randn(WIDTH)

    def run_of(build, *arguments):
        return partial(forward_backward, build(*arguments, graph, reduce), x, grad)

    def dgl_if_right():
        """DGL 1.1.3 gets the gradient of a maximum wrong on ogbl-ddi."""
        run = run_of(by_dgl)
        if reduce == "max" and relative_error(run()[1], ours()[1]) > 1e-4:
            pytest.skip("its gradient is wrong")
        return run

    ours = partial(forward_backward, partial(gf.spmm, graph.fused, reduce=reduce), x, grad)
    methods = peers.methods(harness.device)[: 2 if reduce == "max" else None]
    rivals = [peer(method, partial(run_of, by_torch, method)) for method in methods]
    rivals.append(peer("DGL", dgl_if_right))
    if reduce != "max" or x.is_cuda:  # on a CPU, PyG's maximum takes ten times as long as torch's
        rivals.append(on_edge_index(partial(run_of, by_pyg)))
    case = f"`spmm` {reduce}, {graph.label}, D = {WIDTH}"
    warm_calls = calls_until_warm(WIDTH)
    harness.compare(TOPIC, case, ours, rivals, warm_calls=warm_calls, charted=reduce != "sum")


@cases("graph kind", ("arxiv", "bipartite"), ("arxiv", "square"), ("arxiv", "200 edges"))
def test_sage_conv_on_a_fresh_block(harness, graph, kind):
    """A square block also computes the last hop's rows, which have no edges and are never read."""
    device = harness.device
    edges, num_sources, num_targets = sampled_block(graph, 64 if harness.toy else 1024, (15, 10))
    if kind == "200 edges":
        nodes, edges = edges[:, :200].unique(return_inverse=True)
        num_sources, num_targets = len(nodes), int(edges[1].max()) + 1
    num_targets = num_sources if kind == "square" else num_targets
    edges, plain = edges.to(device), SAGEConv(WIDTH, WIDTH).to(device)
    x, grad = (torch.randn(rows, WIDTH, device=device) for rows in (num_sources, num_targets))

    as_csr = partial(sorted_as_csr, size=(num_targets, num_sources))

    def run_of(layer, adjacency_of):
        leaves = [x.requires_grad_(), *layer.parameters()]

        def run():
            out = layer(x if kind == "square" else (x, x[:num_targets]), adjacency_of(edges))
            return out.detach(), *torch.autograd.grad(out, leaves, grad)

        return run

    rivals = [
        peer("PyG, CSR built at each call", partial(run_of, plain, as_csr)),
        on_edge_index(partial(run_of, plain, torch.clone)),
    ]
    shape = "square" if kind == "square" else "bipartite"
    case = f"`SAGEConv`, a fresh {shape} block of {edges.shape[1]:,} edges, D = {WIDTH}"
    harness.compare(TOPIC, case, run_of(gf.accelerate(copy.deepcopy(plain)), torch.clone), rivals)
