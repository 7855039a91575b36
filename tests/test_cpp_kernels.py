"""Every layout and instruction set of the C++ back end, forced at small sizes."""

import ctypes
import subprocess
import sys
import textwrap
import threading

import pytest
import torch

import graphfuse as gf
from support import DTYPES, assert_close, check_against_reference, features, random_edges

pytestmark = pytest.mark.usefixtures("cpp")

PLANS = {
    "rows": {},
    "clustered_and_streamed": {"cluster_rows": 4, "streams": True},
    "narrow_panels": {"panel_bytes": 32},
    "wide_panels": {"panel_bytes": 512},
    "blocks": {"block_rows": 48},
}


@pytest.fixture(params=PLANS)
def forced_plan(request, force_plan):
    force_plan(**PLANS[request.param])


def graph_with_hubs(num_nodes, num_edges, weighted):
    edges = random_edges(num_nodes, num_edges)
    edges[0, : num_edges // 4] = 3  # a hub in each direction, large enough to be cut
    edges[1, -num_edges // 4 :] = 5
    return gf.Graph(edges, 1 + torch.rand(num_edges) if weighted else None, num_nodes=num_nodes)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_every_layout(isa, forced_plan, dtype, weighted):
    graph = graph_with_hubs(150, 2400, weighted)
    for width in (3, 32, 47, 136):
        x = features(150, width, dtype=dtype)
        check_against_reference(lambda api, x: api.gcn_plus(x, graph, K=2, repulsion=0.5), x)
        check_against_reference(
            lambda api, x: api.gcn_plus_resnorm(x, graph, K=2, repulsion=0.5, every_step=True), x
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_tail(isa, dtype):
    graph = gf.Graph(random_edges(12, 40), num_nodes=12)
    for width in [*range(3, 36), 63, 64, 65, 81, 97, 113, 127, 128, 129]:
        x = features(12, width, dtype=dtype)
        check_against_reference(lambda api, x: api.gcn_plus_resnorm(x, graph, K=2), x)
        check_against_reference(lambda api, x: api.propagate(x, graph, (0.5, 2)), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_conversions_round_as_torch_does(isa, dtype):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, -1)
    loop = gf.Graph(torch.zeros(2, 1, dtype=torch.int64), normalization=None)
    for factor in (1.0, 1.5, 0.3):
        expected = (every_value.float() * factor).to(dtype)
        actual = gf.propagate(every_value, loop, (0, factor))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("weighted", [False, True])
def test_bfloat16_panels_at_every_vector_count(isa, force_plan, weighted):
    force_plan(block_rows=48)
    graph = graph_with_hubs(150, 2400, weighted)
    for width in (3, 8, 12, 20, 24, 28, 40, 48, 56, 64, 80, 96, 131):
        x = features(150, width, dtype=torch.bfloat16)
        check_against_reference(lambda api, x: api.gcn_plus(x, graph, K=10), x)


@pytest.mark.parametrize(
    ("coefficients", "rounds_once"),
    [((0.5, 1, 2), False), ((1, -2, 1), True), ((0,) * 9 + (1,), True)],
    ids=["short", "cancelling", "long"],
)
def test_bfloat16_panels_only_where_their_rounding_is_harmless(
    force_plan, coefficients, rounds_once
):
    force_plan(block_rows=48)
    graph, x = graph_with_hubs(150, 2400, False), features(150, 32, dtype=torch.bfloat16)
    from_float32 = gf.propagate(x.float(), graph, coefficients).bfloat16()
    assert torch.equal(gf.propagate(x, graph, coefficients), from_float32) == rounds_once


@pytest.mark.parametrize("width", [2, 7, 16, 40])
def test_hubs_that_gather_from_hubs(isa, force_plan, width):
    """A step sums every hub's pieces among the other rows, and finishes the hubs last."""
    force_plan()
    hubs, others = torch.tensor([0, 700, 1499]), torch.arange(1500)
    edges = torch.cartesian_prod(others, hubs).T
    among_hubs = torch.cartesian_prod(hubs, hubs).T.repeat(1, 600)
    graph = gf.Graph(torch.cat([edges, edges.flip(0), among_hubs], 1))
    check_against_reference(lambda api, x: api.gcn_plus(x, graph, K=3), features(1500, width))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("every_step", [False, True])
def test_bits_do_not_depend_on_the_thread_count(forced_plan, set_threads, dtype, every_step):
    x, grad, results = features(9000, 64, dtype=dtype), torch.randn(9000, 64, dtype=dtype), []
    for threads in (1, 2, 5):
        set_threads(threads)
        torch.manual_seed(0)
        graph, h = graph_with_hubs(9000, 70_000, weighted=True), x.clone().requires_grad_()
        y = gf.gcn_plus_resnorm(h, graph, K=2, repulsion=0.5, every_step=every_step)
        results.append(torch.cat([y, *torch.autograd.grad(y, h, grad)]))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("num_nodes", "num_edges", "blocked"),
    [(130_000, 80_000_000, True), (4_000, 2_000_000, True), (170_000, 2_300_000, False)],
)
def test_only_dense_graphs_are_blocked(num_nodes, num_edges, blocked):
    from graphfuse._ops.propagate import cpp_plan as plan

    chosen = plan.choose(
        (num_nodes, num_nodes), num_edges, 1024, 10, plan.Caches(32 << 10, 512 << 10)
    )
    assert bool(chosen.block_rows) == blocked


@pytest.mark.parametrize("bad_id", [-1, 4, 2**31 - 1])
@pytest.mark.parametrize("block_rows", [0, 2])
def test_the_builder_checks_ids_itself(bad_id, block_rows):
    from graphfuse._graph.cpp import build_layout
    from graphfuse._graph.structure import Structure

    edges = torch.tensor([[0, 1], [2, bad_id]], dtype=torch.int32)
    with pytest.raises(ValueError, match="out of range"):
        build_layout(Structure(edges, (4, 4)), False, block_rows, 0, 0, 0)


def test_panels_shared_between_threads_or_not(set_threads):
    graph, x = graph_with_hubs(500, 40_000, weighted=False), features(500, 64)
    expected = gf.reference.gcn_plus(x.double(), graph, K=3)
    for threads in (2, 3):
        set_threads(threads)
        assert_close(gf.gcn_plus(x, graph, K=3), expected)


def test_a_kernel_releases_the_gil():
    from graphfuse._ops.norm.cpp import _moments

    x, out, asked, answered = torch.ones(4096, 256), torch.empty(2, 4096), threading.Event(), []
    arguments = x.shape, x.dtype, x, 0.0, out
    other = threading.Thread(target=lambda: answered.append(asked.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that the other thread runs only if this one lets it
    try:
        other.start()
        asked.set()
        assert any(_moments(*arguments) or answered for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_failed_allocation_raises_and_the_process_lives():
    script = """
        import resource, torch, graphfuse as gf
        torch.set_num_threads(1)
        x = torch.ones(1_000_000, 32)
        graph = gf.Graph(torch.tensor([[0], [1]]), num_nodes=len(x))
        gf.gcn_plus(x, graph, K=2)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        before = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + x.nbytes * 3 // 2, before[1]))
        try:
            gf.gcn_plus(x, graph, K=2)
        except MemoryError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, before)
        print(gf.gcn_plus(x, graph, K=2)[-1, 0].round().item())
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True)
    assert output.splitlines() == [
        "graphfuse's C++ kernels could not allocate their working memory",
        "1.0",
    ]


def test_a_struct_that_differs_from_the_librarys_is_refused(cpp):
    from graphfuse._core.cpp import check_size
    from graphfuse._ops.propagate.cpp import NativeOperator

    class Longer(ctypes.Structure):
        _fields_ = (*NativeOperator._fields_, ("more", ctypes.c_int64))

    check_size(NativeOperator, "operator_bytes")
    with pytest.raises(ImportError, match=r"another Longer struct.*reinstall"):
        check_size(Longer, "operator_bytes")
