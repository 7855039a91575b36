"""GCN+, alone and with ResNorm, and what it costs to take in a graph."""

from functools import partial

import torch
from torch_geometric.nn import APPNP

import contenders
import graphfuse as gf
from ceilings import Gather
from contenders import TELEPORT, has_avx512, with_avx2
from graphfuse._tools.cli import peers
from graphfuse._tools.cli.measure import calls_until_warm, forward_backward
from graphfuse._tools.cli.memory import in_use
from harness import (
    agreeing_with,
    cases,
    ceiling,
    from_a_cuda_graph,
    on_edge_index,
    peer,
    quick,
    variant,
    yardstick,
)

TOPIC = "propagation"


class Problem:
    def __init__(self, harness, graph, width, K=10):
        self.harness, self.graph, self.width, self.K = harness, graph, width, K
        self.x, self.grad = graph.randn(width), graph.randn(width)
        self.gcn_plus = partial(gf.gcn_plus, graph=graph.fused, K=K)

    def run_of(self, call):
        return partial(forward_backward, call, self.x, self.grad)

    def loop(self, method):
        return peers.gcn_plus_loop(self.graph.matrices, method, self.K)

    def loops(self, build, every_method=False):
        """On a CPU, the first method has been the fastest on every graph."""
        methods = peers.methods(self.x.device)
        return [
            peer(f"{method} loop", lambda method=method: self.run_of(build(method)))
            for method in (methods if every_method or self.x.is_cuda else methods[:1])
        ]

    def compare(self, ours, rivals, name="GCN+", note="", **facts):
        case = f"{name}, {self.graph.label}, D = {self.width}, K = {self.K}{note}"
        warm_calls = calls_until_warm(self.width, self.K)
        self.harness.compare(TOPIC, case, ours, rivals, warm_calls=warm_calls, **facts)


@cases(
    "graph width K field",
    quick("cora", 7, 16, "PyG too"),
    ("cora", 64, 16, "PyG too"),
    quick("tolokers", 64, 10, "one loop"),
    ("tolokers", 128, 10, "one loop"),
    ("physics", 64, 10, "one loop"),
    *(
        (f"social{nodes}{order}", width, 10, "one loop")
        for nodes in (10, 30, 100)
        for order in ("", "+shuffled")
        for width in (64, 128)
    ),
    ("mesh", 64, 10, "one loop"),
    quick("ddi", 64, 10, "every loop"),
    quick("arxiv", 40, 10, "PyG too"),
    ("arxiv", 256, 10, "one loop"),
    ("arxiv+weighted", 64, 10, "one loop"),
    ("arxiv+shuffled", 64, 10, "one loop"),
    ("cnr", 64, 10, "every loop"),
    ("large", 64, 4, "one loop"),
    ("proteins+weighted", 64, 2, "one loop"),
)
def test_gcn_plus(harness, graph, width, K, field):
    problem = Problem(harness, graph, width, K)
    rivals = problem.loops(problem.loop, every_method=field != "one loop")
    if field == "PyG too":
        on_csr, cached = APPNP(K, TELEPORT, normalize=False), APPNP(K, TELEPORT, cached=True)
        rivals += [
            peer("PyG, CSR", lambda: problem.run_of(lambda h: on_csr(h, graph.matrices[0]))),
            on_edge_index(lambda: problem.run_of(lambda h: cached(h, graph.edge_index))),
        ]
    if harness.on_triton and graph.num_nodes < 10_000:
        rivals.append(from_a_cuda_graph(problem.run_of(problem.gcn_plus)))
    is_plain = "," not in graph.label and (graph.label, width) != ("tolokers", 128)
    weighs = is_plain and problem.x.nbytes > 1 << 24
    problem.compare(problem.run_of(problem.gcn_plus), rivals, charted=is_plain, weighs=weighs)


@cases("graph", "proteins")
def test_dense_graph(harness, graph):
    """Its sources come in blocks that fit L2, so a gather from L2 is its ceiling."""
    problem = Problem(harness, graph, 256, K=4)
    ours, rivals = problem.run_of(problem.gcn_plus), problem.loops(problem.loop)
    if has_avx512(harness.device):
        rivals.append(variant("with AVX2, while the peer keeps AVX-512", with_avx2(ours)))
    gathered = 2 * problem.K * graph.num_edges * problem.x[0].nbytes
    if harness.on_triton:
        from gpu.ceilings import L2Gather

        bare = L2Gather(harness.device, harness.toy)
        rivals.append(ceiling("a bare gather from L2", lambda: bare, gathered / bare.moved_bytes))
    else:
        rivals.append(ceiling("a bare gather from L2", partial(Gather, "L2", gathered // 4), 4))
    problem.compare(ours, rivals, charted=True, weighs=True)


@cases("graph width K", ("arxiv", 64, 10), ("proteins", 256, 4))
def test_bfloat16(harness, graph, width, K):
    problem = Problem(harness, graph, width, K)
    x, grad = problem.x.bfloat16(), problem.grad.bfloat16()
    problem.x, problem.grad = x.float(), grad.float()
    in_float32 = problem.run_of(problem.gcn_plus)
    rivals = [yardstick("graphfuse in float32", in_float32)]
    if x.is_cuda:  # a CPU has no fast product in bfloat16

        def loop():
            narrow = [matrix.bfloat16() for matrix in graph.matrices]
            return partial(forward_backward, peers.gcn_plus_loop(narrow, "sparse.mm", K), x, grad)

        rivals += [peer("sparse.mm loop in bfloat16", loop), *problem.loops(problem.loop)]
    ours = partial(forward_backward, problem.gcn_plus, x, grad)
    problem.compare(ours, rivals, note=", bfloat16", check=agreeing_with(in_float32()))


@cases("graph width", *(("arxiv", width) for width in (2, 4, 7, 12)))
def test_narrow_rows(harness, graph, width):
    problem = Problem(harness, graph, width)
    ours, rivals = problem.run_of(problem.gcn_plus), problem.loops(problem.loop, every_method=True)
    if has_avx512(harness.device):
        rivals.append(yardstick("graphfuse with AVX2", with_avx2(ours)))
    problem.compare(ours, rivals)


@cases("graph", "arxiv")
def test_repulsion(harness, graph):
    problem = Problem(harness, graph, 256)
    rivals = problem.loops(partial(contenders.repelling_loop, graph, K=problem.K))
    problem.compare(
        problem.run_of(partial(problem.gcn_plus, repulsion=0.5)), rivals, "With beta > 0"
    )


@cases("graph every_step", ("arxiv", False), ("arxiv", True))
def test_with_resnorm(harness, graph, every_step):
    problem, norm = Problem(harness, graph, 256), harness.compile(contenders.resnorm)
    forward_backward(norm, problem.x, problem.grad)

    def loop(method):
        if every_step:
            return contenders.loop_with_norm(graph, method, problem.K, norm)
        linear = problem.loop(method)
        return lambda h: norm(linear(h))

    rivals = problem.loops(loop)
    plain = problem.run_of(problem.gcn_plus)
    plain()  # which clusters the graph for its own layout
    rivals.append(yardstick("graphfuse without ResNorm", plain))
    ours = partial(gf.gcn_plus_resnorm, graph=graph.fused, K=problem.K, every_step=every_step)
    name = "ResNorm after every step" if every_step else "ResNorm after the last step"
    problem.compare(problem.run_of(ours), rivals, name, charted=True, weighs=every_step)


@cases("graph width", ("minibatch", 128), ("arxiv", 64))
def test_fresh_edge_index(harness, graph, width):
    problem = Problem(harness, graph, width, K=1)
    edges = graph.edge_index[:, torch.randperm(graph.num_edges)]

    def run_of(layer):
        return problem.run_of(lambda h: layer(h, edges.clone()))

    def on_csr(h, edges):
        matrices = peers.propagation_matrices(edges, None, graph.num_nodes)
        return peers.gcn_plus_loop(matrices, peers.methods(h.device)[0], 1)(h)

    rivals = [
        peer("a loop that builds CSR", partial(run_of, on_csr)),
        on_edge_index(partial(run_of, APPNP(1, TELEPORT))),
    ]
    case = f"A fresh edge_index at each call, {graph.label}, D = {width}, K = 1"
    harness.compare(TOPIC, case, run_of(gf.FusedGCNPlus(1)), rivals)


@cases("graph", "proteins")
def test_building_a_graph(harness, graph):
    edges, x = graph.edge_index[:, torch.randperm(graph.num_edges)], graph.randn(1)
    multiply = peers.product(graph.matrices[0], "embedding_bag")

    def build():
        """Layouts are built on first use, so this includes one narrow step in each direction."""
        built = gf.Graph(edges, num_nodes=graph.num_nodes)
        return built, forward_backward(lambda x: gf.propagate(x, built), x, x)

    before, kept = in_use(harness.device), build()
    held = in_use(harness.device) - before
    del kept
    check = agreeing_with([matrix @ x for matrix in graph.matrices])
    harness.compare(
        TOPIC,
        f"A Graph from an unsorted edge_index, {graph.label}",
        build,
        [yardstick("one embedding_bag product, D = 256", partial(multiply, graph.randn(256)))],
        check=lambda result: check(result[1]),
        warm_calls=0,
        weighs=True,
        held_bytes_per_edge=held / graph.num_edges,
    )
