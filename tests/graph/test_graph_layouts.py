"""Building the C++ layouts: when rows are clustered, and builds that end early."""

import _thread
import gc
import signal
import subprocess
import sys
import textwrap
import threading

import pytest
import torch

import graphfuse as gf
from support import assert_close, features, random_edges

pytestmark = pytest.mark.usefixtures("cpp")
N = 2048


@pytest.fixture
def builds(monkeypatch):
    """(transposed, cluster_rows) of each layout that is built."""
    from graphfuse._graph import cpp

    seen, build = [], cpp.build_layout
    monkeypatch.setattr(
        cpp, "build_layout", lambda s, *a: seen.append((a[0], a[2])) or build(s, *a)
    )
    return seen


def shuffled_communities(weighted):
    """With a hub in each direction, and sources of degree 0."""
    sources = torch.arange(N).repeat(12)
    edges = torch.stack([sources, sources // 16 * 16 + torch.randint(1, 16, sources.shape)])
    edges[0, :1200:2], edges[1, 1:1200:2] = 3, 5
    weight = 1 + torch.rand(len(sources)) if weighted else None
    return gf.Graph(torch.randperm(N)[edges], weight, num_nodes=N, self_loops=False)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("K", "every_step"), [(1, False), (3, False), (3, True)])
def test_only_repeated_use_clusters_and_no_bit_changes(
    force_plan, monkeypatch, builds, weighted, K, every_step
):
    force_plan(cluster_rows=16)
    monkeypatch.setattr("graphfuse._graph.cpp.PASSES_BEFORE_CLUSTERING", 2 * K + 1)
    graph, x, grad = shuffled_communities(weighted), features(N, 40), torch.randn(N, 40)

    def run(lib, x):
        y = lib.gcn_plus_resnorm(
            x.requires_grad_(), graph, K=K, repulsion=0.5, every_step=every_step
        )
        return y, *torch.autograd.grad(y, x, grad.to(x.dtype))

    first = run(gf, x)
    assert builds == [(False, 0), (True, 0)]
    for _ in range(3):
        assert all(map(torch.equal, run(gf, x), first))
    assert builds[2:] == [(False, 16), (True, 16)]
    for found, expected in zip(first, run(gf.reference, x.detach().double()), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("num_nodes", [N, 10 * N], ids=["a panel each", "a shared panel"])
def test_signal_handlers_run_during_a_kernel_and_ctrl_c_stops_it(monkeypatch, num_nodes):
    from graphfuse._ops.propagate import cpp

    graph, x = (
        gf.Graph(random_edges(num_nodes, 400_000), num_nodes=num_nodes),
        features(num_nodes, 64),
    )
    expected, iterate, handled, outs = gf.gcn_plus(x, graph, K=2), cpp._iterate, [], []

    def handler(*_):
        handled.append(gf.gcn_plus(x, graph, K=2))
        if len(handled) == 2:
            raise KeyboardInterrupt
        threading.Timer(0.05, _thread.interrupt_main).start()

    def interrupted(*arguments):
        if not outs:
            outs.append(arguments[-1].zero_())
            threading.Timer(0.05, _thread.interrupt_main).start()
        iterate(*arguments)

    previous = signal.signal(signal.SIGINT, handler)
    monkeypatch.setattr(cpp, "_iterate", interrupted)
    try:
        with pytest.raises(KeyboardInterrupt):
            gf.gcn_plus(x, graph, K=50_000)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not outs[0].any()
    assert all(torch.equal(y, expected) for y in (*handled, gf.gcn_plus(x, graph, K=2)))


def test_ctrl_c_as_a_layout_is_finished_frees_it(monkeypatch):
    from graphfuse._graph import cpp

    gc.collect()
    build, free, freed = cpp._build, cpp._free, []

    def interrupted(*arguments):
        build(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(cpp, "_build", interrupted)
    monkeypatch.setattr(cpp._Handle, "free", lambda _, it: freed.append(bool(it)) or free(it))
    with pytest.raises(KeyboardInterrupt):
        gf.propagate(features(N, 3), random_edges(N, 100))
    gc.collect()
    assert freed == [True]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")
def test_a_forked_child_and_an_allocation_that_fails_in_the_builder():
    script = """
        import os, resource, signal, torch, graphfuse as gf
        torch.set_num_threads(2)
        torch.ones(1 << 20).sqrt()  # starts OpenMP's threads, before the kernels are loaded
        x, edges, weight = torch.randn(600, 8), torch.randint(600, (2, 3000)), torch.rand(3000)
        matrix, pair = torch.ones(600, 600).to_sparse_csr(), tuple(edges.repeat(1, 20))
        if os.fork() == 0:
            signal.alarm(120)
            threads = torch.get_num_threads()  # LLVM's OpenMP resets it in a child
            for raw in (matrix, pair):
                gf.Graph(raw), gf.propagate(x, raw), gf.spmm(raw, x)
            for backend in ("cpp", "torch"):
                with gf.use_backend(backend):
                    layer = gf.FusedGCNPlus(2, repulsion=0.01, norm=gf.FusedResNorm())
                    layer(x.requires_grad_(), edges.clone()).sum().backward()
                    graph = gf.Graph(edges, num_nodes=600).with_weights(1 + weight.requires_grad_())
                    layer(x, graph).sum().backward()
            os._exit(torch.get_num_threads() - threads)
        print(os.waitstatus_to_exitcode(os.wait()[1]))

        torch.set_num_threads(1)
        x, edges = torch.ones(2, 1), torch.tensor([[0], [1]]).expand(2, 10_000_000)
        graph = gf.Graph(edges, normalization="rw")
        gf.propagate(x, edges[:, :1])
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        before = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + (60 << 20), before[1]))  # one of two arrays
        try:
            gf.propagate(x, graph)
        except MemoryError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, before)
        print(gf.propagate(x, graph).round().flatten().tolist())
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True)
    assert output.splitlines() == [
        "0",
        "graphfuse's C++ kernels could not allocate their working memory",
        "[1.0, 1.0]",
    ]
