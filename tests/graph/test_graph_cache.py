"""What happens to a graph and a module over the life of a training loop."""

import copy
import gc
import io
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import graphfuse as gf
from graphfuse._graph import cache, snapshots
from support import assert_close, check_against_reference, features, random_edges

N, E, D = 20, 70, 6


def smooth(lib, x, graph):
    return lib.gcn_plus_resnorm(x, graph, K=2, repulsion=0.1, every_step=True)


def check(x, graph):
    check_against_reference(lambda lib, x: lib.propagate(x, graph), x)


def with_gradient(x, graph):
    x = x.detach().requires_grad_()
    out = smooth(gf, x, graph)
    return torch.stack([out.detach(), *torch.autograd.grad(out, x, x.detach().cos())])


@pytest.fixture
def x():
    return features(N, D, dtype=torch.float64)


@pytest.fixture
def layouts(monkeypatch):
    """Grows by one whenever a graph is laid out."""
    taken, take = [], snapshots.take_structure
    monkeypatch.setattr(snapshots, "take_structure", lambda *a: taken.append(1) or take(*a))
    return taken


# Never stale


def test_an_unchanged_edge_index_is_laid_out_once(x, layouts):
    edges = random_edges(N, E)
    for _ in range(3):
        check(x, edges)
    assert len(layouts) == 1


def test_another_graph_of_the_same_shape_at_the_same_address(x):
    memory = torch.empty(2, E, dtype=torch.int64).numpy()
    for seed in range(4):
        memory[:] = random_edges(N, E, seed=seed).numpy()
        check(x, torch.from_numpy(memory))


@pytest.mark.parametrize(
    "edit",
    [
        lambda edges: edges.copy_(edges.flip(0)),
        lambda edges: edges[0, 5:].zero_(),
        lambda edges: edges.detach().clamp_(max=3),
        lambda edges: edges.set_(random_edges(N, E, seed=1)),
        lambda edges: edges.resize_(2, E // 2),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_edge_index_edited_in_place(x, edit, mode):
    with mode():
        edges = random_edges(N, E)
        before = gf.propagate(x, edges)
        edit(edges)
        assert_close(gf.propagate(x, edges), gf.reference.propagate(x, edges))
        assert not torch.allclose(gf.propagate(x, edges), before)


def test_the_same_edges_with_more_nodes(x):
    edges = random_edges(N, E)
    check(x, edges)
    check(torch.cat([x, x]), edges)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_weights_edited_in_place(x, mode):
    layer = gf.FusedGCNPlus(2)
    with mode():
        edges, weight = random_edges(N, E), torch.rand(E, dtype=torch.float64)
        for _ in range(2):
            expected = gf.reference.gcn_plus(x, gf.Graph(edges, weight, num_nodes=N), K=2)
            assert_close(layer(x, edges, weight), expected)
            weight[::2] *= 3


@pytest.mark.parametrize("form", ["csr", "coo", "SparseTensor", "EdgeIndex", "Data"])
def test_the_tensors_behind_an_adjacency_edited_in_place(x, form, layouts):
    from torch_geometric import EdgeIndex
    from torch_geometric.data import Data

    offsets, values = torch.arange(N + 1), torch.ones(N, dtype=torch.float64)
    index = torch.stack([torch.arange(N), torch.arange(N).roll(1)])
    if form == "csr":
        graph = torch.sparse_csr_tensor(offsets, index[1], values, (N, N), check_invariants=True)
    elif form == "coo":
        graph = torch.sparse_coo_tensor(index, values, (N, N), check_invariants=True)
    elif form == "SparseTensor":
        matrix = pytest.importorskip("torch_sparse").SparseTensor
        graph = matrix(rowptr=offsets, col=index[1], value=values, sparse_sizes=(N, N))
    else:
        graph = EdgeIndex(index) if form == "EdgeIndex" else Data(x, index, edge_weight=values)
    for edit in (lambda: None, lambda: values[3:9].mul_(2), lambda: values[0].add_(1)):
        edit()
        check(x, graph)
        check(x, graph)
    assert len(layouts) == 1
    index[1, 4] = 9
    check(x, graph)
    assert len(layouts) == 2
    offsets[5] = 4
    check(x, graph)


@pytest.mark.parametrize("form", ["csr", "SparseTensor"])
def test_an_unchanged_matrix_is_not_expanded_again(x, form, monkeypatch):
    dense = torch.rand(N, N, dtype=torch.float64).round()
    matrix = dense.to_sparse_csr()
    if form == "SparseTensor":
        matrix = pytest.importorskip("torch_sparse").SparseTensor.from_dense(dense)
    expected = gf.propagate(x, matrix)
    with pytest.raises(ValueError, match="num_nodes"):
        gf.propagate(x[1:], matrix)
    monkeypatch.delattr("graphfuse._graph.formats.read")
    assert torch.equal(gf.propagate(x, matrix), expected)


def test_weights_that_are_frozen_and_learnt_in_turn(x):
    edges, layer = random_edges(N, E), gf.FusedGCNPlus(2)
    weight = torch.nn.Parameter(1 + torch.rand(E, dtype=x.dtype))
    optimizer = torch.optim.Adam([weight], lr=0.2, fused=True)  # moves no version counter
    for _ in range(2):
        weight.requires_grad_(False)
        expected = gf.reference.gcn_plus(x, gf.Graph(edges, weight, num_nodes=N), K=2)
        assert_close(layer(x, edges, weight), expected)
        layer(x, edges, weight.requires_grad_()).square().sum().backward()
        optimizer.step()


def test_an_edit_between_forward_and_backward_does_not_reach_the_gradient(x):
    edges = random_edges(N, E)
    (expected,) = torch.autograd.grad(smooth(gf, x.requires_grad_(), edges).sin().sum(), x)
    out = smooth(gf, x, edges)
    smooth(gf, x, edges.zero_())
    assert torch.equal(torch.autograd.grad(out.sin().sum(), x)[0], expected)


def test_graphs_computed_and_edited_under_inductor(x):
    layer = gf.FusedGCNPlus(1)

    def run(x, edges, weight):
        for shift in range(1, 4):  # each turn's graph can reuse the buffers of the last
            x = layer(x, (edges * shift + 1) % N, weight + shift)
        x = layer(x, edges, weight)
        edges.copy_((edges + 3) % N)
        weight.mul_(weight)
        return layer(x, edges, weight)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True)
    graph = [random_edges(N, E), torch.rand(E, dtype=torch.float64)]
    twin = copy.deepcopy(graph)
    with torch.no_grad():
        for _ in range(3):
            assert_close(layer(x, *graph), layer(x, *copy.deepcopy(twin)))
            assert_close(compiled(x, *graph), run(x, *twin))


def test_gradients_through_graphs_computed_under_inductor(x):
    def run(lib, x, edges):
        for shift in range(1, 4):
            x = lib.propagate(x, (edges * shift + 1) % N)
        return x

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True)
    for seed in range(3):
        edges = random_edges(N, E, seed=seed)
        check_against_reference(
            lambda lib, x, e=edges: (compiled if lib is gf else run)(lib, x, e), x
        )


# Memory


def live_tensors():
    gc.collect()
    return sum(type(thing) is torch.Tensor for thing in gc.get_objects())


@pytest.mark.parametrize("kind", ["edge_index", "Graph", "csr", "compiled"])
def test_mini_batch_graphs_die_with_their_batch(x, kind):
    layer = gf.FusedGCNPlus(1)
    if kind == "compiled":
        layer.compile(fullgraph=True, backend="aot_eager")
    x.requires_grad_()

    def train(seed):
        graph = random_edges(N, E, seed=seed), torch.rand(E)
        if kind == "Graph":
            graph = [gf.Graph(*graph, num_nodes=N)]
        elif kind == "csr":
            graph = [torch.rand(N, N).round().to_sparse_csr()]
        layer(x, *graph).sum().backward()

    def held():
        return len(cache._entries), len(snapshots._structures), len(snapshots._adjacencies)

    train(0)
    tensors, before = live_tensors(), held()
    gc.disable()  # a GPU's memory cannot wait for the cycle collector
    try:
        for seed in range(2000 if kind == "edge_index" else 100):
            train(seed)
        assert held() == before
    finally:
        gc.enable()
    assert live_tensors() == tensors


# Grad modes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("raw", [True, False])
def test_training_after_a_first_call_without_gradients(mode, raw, device):
    x, weight = features(N, D, device=device), torch.rand(E, device=device) + 0.5
    with mode():
        edges = random_edges(N, E, device=device)
        graph = edges if raw else gf.Graph(edges, weight, num_nodes=N)
        smooth(gf, x, graph)
    plain = graph if not raw else edges.clone()
    check_against_reference(lambda lib, x: smooth(lib, x, graph if lib is gf else plain), x)


# Learnable weights


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("fused_optimiser", [True, False])
def test_learning_edge_weights(x, raw, fused_optimiser, layouts):
    edges = random_edges(N, E)
    graph = edges if raw else gf.Graph(edges, num_nodes=N)
    layer = gf.FusedGCNPlus(2, repulsion=0.1, norm=gf.FusedResNorm(), every_step=True)

    def train(forward):
        weight = torch.nn.Parameter(torch.ones(E, dtype=torch.float64))
        optimizer = torch.optim.Adam([weight], lr=0.05, eps=1e-2, fused=fused_optimiser)
        for _ in range(5):
            optimizer.zero_grad()
            forward(weight).sin().sum().backward()
            optimizer.step()
        return weight - 1

    actual = train(lambda w: layer(x, graph, w) if raw else layer(x, graph.with_weights(w)))
    assert len(layouts) == 1
    assert actual.abs().max() > 0.1
    assert_close(actual, train(lambda w: smooth(gf.reference, x, gf.Graph(edges, w, num_nodes=N))))


@pytest.mark.parametrize("normalization", ["sym", "rw", None])
@pytest.mark.parametrize("every_step", [True, False])
def test_weight_gradient_on_each_back_end(normalization, every_step, device):
    edges = random_edges(N, E, device=device)
    options = {"K": 2, "every_step": every_step, "repulsion": 0.2 if normalization else None}

    def run(lib, x, weight):
        graph = gf.Graph(edges, weight, num_nodes=N, normalization=normalization)
        return lib.gcn_plus_resnorm(x, graph, **options)

    check_against_reference(run, features(N, D, device=device), torch.rand(E, device=device) + 0.5)


def test_a_graph_with_learnable_weights_serves_several_backward_passes(x):
    weight = torch.nn.Parameter(torch.rand(E, dtype=torch.float64) + 0.5)
    graph = gf.Graph(random_edges(N, E), weight, num_nodes=N)
    first, second = (torch.autograd.grad(smooth(gf, x, graph).sum(), weight)[0] for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("every_step", [True, False])
def test_weight_gradient_holds_nothing_per_edge_and_feature(every_step, cpp):
    K, width, count = 4, 64, 1000
    x, weight = features(N, width), torch.rand(count, requires_grad=True)
    layer = gf.FusedGCNPlus(K, norm=gf.FusedResNorm(), every_step=every_step, dropout=0.1)
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled,
    ):
        layer(x, random_edges(N, count), weight).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profiled.events())
    assert K * x.nbytes <= largest < count * width * x.itemsize / 4
    matrices = sum(t.numel() for t in saved if t.shape[-2:] == x.shape and t is not x)
    assert matrices <= K * x.numel()
    assert sum(t.shape[-1:] == (count,) for t in saved) == 2  # edges and weights, but no masks


# Backward, more than once


def test_a_kept_loss_keeps_no_graph_once_backward_has_run(x):
    graph = gf.Graph(random_edges(N, E), num_nodes=N)
    structure = weakref.ref(graph._adjacency.structure)
    loss = smooth(gf, x.requires_grad_(), graph).sum()
    del graph
    loss.backward(retain_graph=True)
    assert structure() is not None
    loss.backward()
    assert structure() is None


def test_offloading_saved_tensors_does_not_lay_the_graph_out_again(x, layouts):
    graph = gf.Graph(random_edges(N, E), 1 + torch.rand(E), num_nodes=N)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        offloaded = with_gradient(x, graph)
    assert torch.equal(offloaded, with_gradient(x, graph))
    assert len(layouts) == 1


def test_retain_graph(device):
    x = features(N, D, device=device).requires_grad_()
    out = smooth(gf, x, random_edges(N, E, device=device))
    grad = torch.randn_like(out)
    first, second = (torch.autograd.grad(out, x, grad, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("every_step", [True, False])
def test_activation_checkpointing_with_dropout_and_learnable_weights(x, reentrant, every_step):
    layer = gf.FusedGCNPlus(3, norm=gf.FusedResNorm(), every_step=every_step, dropout=0.3)
    edges, start = random_edges(N, E), torch.rand(E, dtype=torch.float64)

    def gradients(run):
        torch.manual_seed(1)
        inputs = x.clone().requires_grad_(), start.clone().requires_grad_()
        run(lambda x, weight: layer(x, edges.flip(0), weight), *inputs).sin().sum().backward()
        return [leaf.grad for leaf in inputs]

    expected = gradients(lambda block, *inputs: block(*inputs))
    actual = gradients(lambda *arguments: checkpoint(*arguments, use_reentrant=reentrant))
    assert all(map(torch.equal, actual, expected))


def test_the_same_inputs_give_the_same_bits(device):
    x, edges = features(N, D, device=device), random_edges(N, E, device=device)
    assert torch.equal(with_gradient(x, edges), with_gradient(x, edges.clone()))


# Threads and processes


@pytest.mark.parametrize("raw", [True, False])
def test_threads_share_one_fresh_graph(raw):
    inputs = [features(500, 8 + i) for i in range(8)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for seed in range(3):
            edges = random_edges(500, 5000, seed=seed)
            graph = edges.clone() if raw else gf.Graph(edges, num_nodes=500)
            with ThreadPoolExecutor(4) as pool:
                results = list(pool.map(with_gradient, inputs, [graph] * len(inputs)))
            assert all(map(torch.equal, results, [with_gradient(x, edges) for x in inputs]))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_after_the_parent_used_its_threads():
    x, edges = features(4000, 32), random_edges(4000, 60_000)
    graph = gf.Graph(edges, num_nodes=len(x))

    def collate(_):
        fresh = gf.Graph(edges, num_nodes=len(x))
        return smooth(gf, x, graph), smooth(gf, x, fresh), fresh

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = smooth(gf, x, graph)
        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 300}
        [(inherited, built, sent)] = DataLoader([0], collate_fn=collate, **options)
    finally:
        torch.set_num_threads(threads)
    for result in (inherited, built, smooth(gf, x, sent)):
        assert torch.equal(result, expected)


# Copies


def test_a_module_that_has_run_is_copied_saved_and_moved_without_its_caches(x):
    def build():
        return gf.FusedGCNPlus(2, norm=gf.FusedResNorm(track_running_stats=True)).double()

    module, edges = build(), random_edges(N, 5000)
    size = len(pickle.dumps(module))
    module(x, edges)
    assert len(pickle.dumps(module)) < size + 100
    file, restored = io.BytesIO(), build()
    torch.save(module.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    expected = module.eval()(x, edges)
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), restored):
        assert torch.equal(clone.eval()(x, edges), expected)
    assert_close(module.to(torch.float32)(x.float(), edges), expected)


def test_a_graph_that_has_run_is_copied_and_saved_without_its_layout(x):
    graph = gf.Graph(random_edges(N, E), torch.rand(E) + 0.5, num_nodes=N, normalization="rw")
    size = len(pickle.dumps(graph))
    expected = with_gradient(x, graph)
    assert len(pickle.dumps(graph)) < size + 100
    file = io.BytesIO()
    torch.save(graph, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for clone in (copy.deepcopy(graph), copy.copy(graph), loaded, graph.to("cpu")):
        assert torch.equal(with_gradient(x, clone), expected)
