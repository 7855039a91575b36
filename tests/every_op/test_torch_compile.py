"""opcheck, torch.compile, torch.export, autocast, higher derivatives, and what is unsupported."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import graphfuse as gf
import graphfuse.pyg
from support import assert_close, features, random_edges

N, E, D = 12, 40, 5

# Each takes the library or its reference, x, and a graph.
CALLS = {
    "node_stats": lambda lib, x, graph: torch.stack(lib.node_stats(x)),
    "resnorm": lambda lib, x, graph: lib.resnorm(x),
    "resnorm with batch": lambda lib, x, graph: lib.resnorm(x, parity(x), 2),
    "step": lambda lib, x, graph: lib.gcn_plus_step(x, x.sin(), graph, repulsion=0.1),
    "gcn_plus": lambda lib, x, graph: lib.gcn_plus(x, graph, K=2, repulsion=0.1),
    "last step": lambda lib, x, graph: lib.gcn_plus_resnorm(x, graph, K=2),
    "every step": lambda lib, x, graph: lib.gcn_plus_resnorm(x, graph, K=2, every_step=True),
    "propagate": lambda lib, x, graph: lib.propagate(x, graph, (0.5, 0.0, -1.0)),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def parity(x):
    return torch.arange(x.shape[-2], device=x.device) % 2


def every_call(lib, x, graph):
    return torch.cat([call(lib, x, graph).flatten() for call in CALLS.values()])


def sample(num_nodes=N, device="cpu"):
    return features(num_nodes, D, dtype=torch.float64, device=device).requires_grad_()


def weights(device="cpu"):
    return (torch.rand(E, dtype=torch.float64, device=device) + 0.5).requires_grad_()


def assert_same_with_gradients(actual, expected, inputs):
    assert_close(actual, expected)
    grad = torch.randn_like(expected)
    found, wanted = (torch.autograd.grad(out, inputs, grad) for out in (actual, expected))
    for one, other in zip(found, wanted, strict=True):
        assert_close(one, other, what="gradient")


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lin = torch.nn.Linear(D, D, dtype=torch.float64)
        self.smooth = gf.FusedGCNPlus(2, repulsion=0.1, norm=gf.FusedResNorm(), **options)
        self.norm = gf.FusedResNorm(D)

    def forward(self, x, graph, weight=None, batch=None, batch_size=None):
        x = self.smooth(self.lin(x), graph, weight, batch, batch_size)
        return self.norm(x.tanh(), batch, batch_size)


class OpCalls(TorchDispatchMode):
    """Records the calls of graphfuse's ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "graphfuse":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


# opcheck


def check_ops(call, device, **options):
    x, edges = sample(device=device), random_edges(N, E, device=device)
    graph = gf.Graph(edges, weights(device), num_nodes=N)
    with OpCalls() as recorded:
        out = call(gf, x, graph)
        out.backward(torch.randn_like(out))
    assert len(recorded.calls) >= 2
    for op, args in recorded.calls:
        learns = not op.name().endswith("backward")
        args = [
            arg.detach().clone().requires_grad_(learns and arg.shape in (x.shape, (E,)))
            if isinstance(arg, torch.Tensor)
            else arg
            for arg in args
        ]
        torch.library.opcheck(op, args, **options)


@each_call
def test_opcheck(call):
    check_ops(call, "cpu")


def test_each_back_end_matches_the_schemas_and_the_fakes(device):
    for name in ("node_stats", "step", "last step", "every step"):
        check_ops(CALLS[name], device, test_utils=("test_schema", "test_faketensor"))


# torch.compile


@pytest.mark.parametrize("raw", [True, False])
def test_every_function_compiles_whole(raw):
    x, edges = sample(), random_edges(N, E)
    graph = edges if raw else gf.Graph(edges, num_nodes=N)
    compiled = torch.compile(every_call, fullgraph=True, backend="aot_eager")
    assert_same_with_gradients(compiled(gf, x, graph), every_call(gf.reference, x, graph), [x])


def test_inductor_forward_and_backward():
    model = Model(every_step=True)
    x, edges, weight = sample(), random_edges(N, E), weights()
    graph = gf.Graph(edges.flip(0), num_nodes=N)

    def run(x, weight):
        return model(model(x, edges, weight), graph.with_weights(weight))

    inputs = [x, weight, *model.parameters()]
    compiled = torch.compile(run, fullgraph=True)
    assert_same_with_gradients(compiled(x, weight), run(x, weight), inputs)


@pytest.mark.parametrize("kind", ["edge_index", "Graph", "Graph built inside", "batch", "pyg"])
def test_ten_sizes_compile_at_most_twice(kind):
    model, conv = Model(), gf.pyg.GCNConv(D, 7).double()

    def run(x, graph, batch, batch_size):
        if kind == "pyg":
            return conv(x, graph)
        if kind == "Graph built inside":
            graph = gf.Graph(graph, num_nodes=len(x))
        return model(x, graph, None, batch, batch_size)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(run, fullgraph=True, backend=counter)
    for i in range(10):
        x, graph = sample(N + i), random_edges(N + i, E + 3 * i, seed=i)
        graph = gf.Graph(graph, num_nodes=len(x)) if kind == "Graph" else graph
        groups = (torch.arange(len(x)) % (2 + i), 2 + i) if kind == "batch" else (None, None)
        assert_same_with_gradients(compiled(x, graph, *groups), run(x, graph, *groups), [x])
    assert counter.frame_count <= 2


def test_dynamic_shapes_from_the_start():
    model = Model()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, stance in ((N, "default"), (N + 1, "fail_on_recompile")):
        x, edges = sample(size), random_edges(size, E + size)
        with torch.compiler.set_stance(stance):
            assert_same_with_gradients(compiled(x, edges), model(x, edges), [x])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_matrix_works_in_compiled_code_with_graph_breaks(layout):
    model, x = Model(), sample()
    matrix = (torch.rand(N, N) + 1).to_sparse(layout=layout)
    compiled = torch.compile(model, backend="aot_eager")
    assert_same_with_gradients(compiled(x, matrix), model(x, matrix), [x])


def test_meta_tensors_give_shapes():
    out = Model().to("meta")(sample().to("meta"), random_edges(N, E).to("meta"))
    assert out.shape == (N, D)


def test_compiled_edge_dropout_is_fresh_and_reproducible():
    layer, x, edges = gf.FusedGCNPlus(2, dropout=0.5), sample(), random_edges(N, E)
    compiled = torch.compile(
        lambda x: (layer(x, edges), layer(x, edges)), fullgraph=True, backend="aot_eager"
    )
    torch.manual_seed(3)
    first, second = compiled(x)
    assert not torch.equal(first, second)
    torch.manual_seed(3)
    assert_same_with_gradients(first, layer(x, edges), [x])


def test_compiled_running_stats():
    eager, compiled = (gf.FusedResNorm(track_running_stats=True).double() for _ in range(2))
    compiled.compile(fullgraph=True, backend="aot_eager")
    for training in (True, True, False):
        x = sample()
        assert_same_with_gradients(compiled.train(training)(x), eager.train(training)(x), [x])


def test_compiled_code_refuses_a_bad_graph():
    compiled = torch.compile(gf.propagate, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=f"node id {N}"):
        compiled(sample(), torch.tensor([[0], [N]]))


def test_compiled_code_follows_use_backend(cpp, monkeypatch):
    used, load = set(), gf._backends.load
    compiled = torch.compile(gf.resnorm, fullgraph=True, backend="aot_eager")
    x = sample()
    for name in ("torch", "cpp", "torch"):
        with gf.use_backend(name):
            out = compiled(x)
        with monkeypatch.context() as patch:
            patch.setattr(gf._backends, "load", lambda name: used.add(name) or load(name))
            out.sum().backward()  # on the back end that forward used
        assert used == {name}
        used.clear()


# torch.export


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_takes_other_graphs(strict):
    model = Model(every_step=True)
    nodes, count = torch.export.Dim("nodes", min=2), torch.export.Dim("edges", min=2)
    program = torch.export.export(
        model,
        (sample(), random_edges(N, E), weights()),
        dynamic_shapes=({0: nodes}, {1: count}, {0: count}),
        strict=strict,
    )
    exported = reloaded(program)
    x, edges, weight = sample(N + 5), random_edges(N + 5, 30), torch.rand(30).double() + 1
    for _ in range(2):
        assert_same_with_gradients(exported(x, edges, weight), model(x, edges, weight), [x])
        edges.copy_(edges.flip(0))


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_carries_its_models_graph(strict):
    class Holder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.graph = gf.Graph(random_edges(N, E), weights().detach(), num_nodes=N)

        def forward(self, x):
            return every_call(gf, x, self.graph)

    model, x = Holder(), sample()
    exported, expected = reloaded(torch.export.export(model, (x,), strict=strict)), model(x)
    del model
    assert_close(exported(x), expected)


def test_a_program_exported_without_gradients_can_be_trained():
    model, x, edges = Model(every_step=True), sample(), random_edges(N, E)
    with torch.no_grad():
        exported = torch.export.export(model, (x, edges)).module()
    assert_same_with_gradients(exported(x, edges), model(x, edges), [x])


def test_an_op_refuses_a_device_that_its_back_end_cannot_serve(monkeypatch):
    def refuse(device):
        raise RuntimeError("not on this device")

    with gf.use_backend("torch"):
        program = torch.export.export(gf.FusedResNorm(), (sample(),)).module()
    monkeypatch.setattr(gf._backends.load("torch"), "check_device", refuse)
    with pytest.raises(RuntimeError, match=r"'torch' back end cannot run .* not on this device"):
        program(sample())


# autocast


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(dtype, device):
    x = features(N, D, dtype=dtype, device=device).requires_grad_()
    edges, weight = random_edges(N, E, device=device), weights(device)
    results = []
    for enabled in (True, False):
        with torch.autocast(device.type, torch.bfloat16, enabled):
            graph = gf.Graph(edges, weight.float(), num_nodes=N)
            out = CALLS["every step"](gf, CALLS["step"](gf, gf.resnorm(x), graph), graph)
            results.append([out, *torch.autograd.grad(out, [x, weight], out.detach().cos())])
        assert out.dtype == dtype
    assert all(map(torch.equal, *results))


# Higher derivatives


@each_call
@pytest.mark.parametrize("learns_weights", [True, False])
def test_second_derivatives(call, learns_weights):
    graph = gf.Graph(random_edges(N, E), num_nodes=N)

    def run(x, weight):
        return call(gf, x, graph.with_weights(weight))

    inputs = sample(), weights().requires_grad_(learns_weights)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


def test_a_gradient_penalty_equals_the_references(device):
    x, weight = sample(device=device), weights(device)
    edges = random_edges(N, E, device=device)

    def penalty(lib):
        out = every_call(lib, x, gf.Graph(edges, weight, num_nodes=N))
        gradients = torch.autograd.grad(out.sin().sum(), [x, weight], create_graph=True)
        return sum(gradient.square().sum() for gradient in gradients)

    assert_same_with_gradients(penalty(gf), penalty(gf.reference), [x, weight])


# What is unsupported


@pytest.mark.parametrize(
    "build", [gf.FusedResNorm, lambda: gf.FusedGCNPlus(2), lambda: gf.pyg.GCNConv(2, 2)]
)
def test_torchscript_is_refused(build):
    with pytest.raises(RuntimeError, match=r"does not support TorchScript; use torch\.compile"):
        torch.jit.script(torch.nn.Sequential(build()))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_traced_program_refuses_inputs_that_do_not_fit():
    x, edges, weight, batch = features(N, D), random_edges(N, E), torch.rand(E), torch.arange(N) % 2
    layer = torch.jit.trace(gf.FusedGCNPlus(2), (x, edges, weight))
    norm = torch.jit.trace(gf.FusedResNorm(), (x, batch))
    step = torch.jit.trace(lambda z, h: gf.gcn_plus_step(z, h, edges), (x, x.clone()))
    for call, message in [
        (lambda: layer(x, edges, weight[1:]), "one value for each edge"),
        (lambda: layer(x, edges.float(), weight), "int32 or int64"),
        (lambda: layer(x, edges.T, weight), r"\[2, E\]"),
        (lambda: layer(x.expand(N, N, D), edges, weight), r"\[N, D\]"),
        (lambda: norm(x, batch[1:]), "one id for each"),
        (lambda: norm(x.long(), batch), "got torch.int64"),
        (lambda: step(x, x.bfloat16()), "one dtype"),
        (lambda: step(x, x[1:]), "one shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):  # TorchScript wraps the error
            call()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_jit_trace_does_not_freeze_the_graph():
    model, x, edges = Model(), sample(), random_edges(N, E)
    traced = torch.jit.trace(model, (x, edges))
    assert_close(traced(x, edges.flip(0)), model(x, edges.flip(0)))


@each_call
def test_vmap_equals_a_loop(call):
    x, edges = features(3, N, D, dtype=torch.float64).requires_grad_(), random_edges(N, E)
    expected = torch.stack([call(gf, one, edges) for one in x])
    assert_same_with_gradients(torch.vmap(lambda x: call(gf, x, edges))(x), expected, [x])


@each_call
@pytest.mark.parametrize("transform", ["grad", "jacrev", "jacfwd", "dual"])
def test_other_ways_to_differentiate_are_refused(call, transform):
    x, edges = sample().detach(), random_edges(N, E)

    def run(x):
        return call(gf, x, edges).sum()

    def dual(x):
        with torch.autograd.forward_ad.dual_level():
            return run(torch.autograd.forward_ad.make_dual(x, x))

    with pytest.raises(NotImplementedError, match=r"graphfuse\.reference"):
        (dual if transform == "dual" else getattr(torch.func, transform)(run))(x)


@pytest.mark.parametrize("raw", [True, False])
def test_a_tangent_on_the_weights_is_refused(raw):
    x, edges, weight = sample().detach(), random_edges(N, E), torch.ones(E)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(weight, weight)
        graph = (edges, dual) if raw else (gf.Graph(edges, dual, num_nodes=N),)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            gf.FusedGCNPlus(2)(x, *graph)


def test_the_reference_serves_torch_func_in_the_weights():
    x, edges, weight = sample(N - 1).detach(), random_edges(N, E), weights()
    edges[0, -1] = N - 2

    def loss(weight, lib):
        return lib.propagate(x, gf.Graph(edges, weight)).sin().sum()

    expected = torch.autograd.grad(loss(weight, gf), weight)[0]
    assert_close(torch.func.jacfwd(loss)(weight.detach(), gf.reference), expected)


@each_call
def test_the_reference_serves_torch_func(call):
    x, edges = sample(), random_edges(N, E)
    found = torch.func.grad(lambda x: call(gf.reference, x, edges).sin().sum())(x.detach())
    assert_close(found, torch.autograd.grad(call(gf, x, edges).sin().sum(), x)[0])
