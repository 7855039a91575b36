"""`aggregate` against float64 autograd on gathered rows."""

import _thread
import gc
import random
import signal
import threading
import weakref

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import graphfuse as gf
from graphfuse._ops.aggregate import plain
from message_cases import CASES, Case, S, T, check, chunks_taken, graph_with_hubs, heads, problem
from support import TOLERANCE, assert_close, check_against_reference, random_edges


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(plain, "_CPU_ELEMENTS", 2000)


@pytest.mark.parametrize("name", CASES)
def test_messages_that_people_write(name, backend, device):
    check(CASES[name], backend, device, hub=140 if backend == "triton" else 600)


@pytest.mark.parametrize("width", [2, 16, 70, 300])
@pytest.mark.parametrize("name", ["gen", "attention", "gated", "look up"])
def test_widths_on_each_instruction_set(name, width, isa):
    check(CASES[name], "cpp", "cpu", width, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits(dtype, backend, device):
    case = Case(lambda x_j, x_i, e, w, _: (x_j + e @ w) * x_i, "mean")
    check(case, backend, device, 8, dtype, hub=20)


UNARY = [
    *(torch.neg, torch.relu, torch.abs, torch.sigmoid, torch.tanh, torch.square),
    *(F.silu, F.gelu, F.elu, F.selu, F.leaky_relu, F.softplus, F.relu6, F.hardtanh),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x.tanh().exp(),
    lambda x: (x * x + 1).log(),
    lambda x: x.abs().log1p(),
    lambda x: (x * x + 1).rsqrt(),
    lambda x: (x.abs() + 1) ** 0.5,
    lambda x: (2 - x).clamp(-1, 2.5),
    lambda x: x.masked_fill(~(x >= 0.3) & (x != 1), 0.25),
    lambda x: (heads(x) * heads(x).tanh().mean(-1, keepdim=True)).flatten(1),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum),
    lambda a, b: a / (b.abs() + 1),
    lambda a, b: torch.where((a <= b) | (a > 1), a, 2 * b),
]


@pytest.mark.parametrize("seed", range(len(UNARY)))
def test_random_programs(seed, backend, device):
    if backend == "triton" and seed % 3:
        pytest.skip("the interpreter takes a third of the programs")

    def message(x_j, x_i, e, w, _):
        draw, values = random.Random(seed), [x_j, x_i, e @ w, x_j * w[0]]
        last = x_j + x_i
        for step in range(3):
            values.append(last := UNARY[(seed + step) % len(UNARY)](last))
            values.append(last := draw.choice(BINARY)(last, draw.choice(values[:-1])))
        return last

    check(Case(message, ("sum", "mean")[seed % 2]), backend, device, hub=20)


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "sigmoid", "tanh", "sqrt"])
def test_elementary_functions_over_their_whole_range(name, isa):
    sizes = torch.cat([torch.logspace(-44, 38, 500), torch.linspace(0, 88.7, 500)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])[:, None]
    loops, function = torch.arange(len(x)).expand(2, -1), getattr(torch, name)
    out = gf.aggregate(loops, lambda a, b, _: function(a * b), source=x, target=torch.ones_like(x))
    expected = function(x.double()).float()
    torch.testing.assert_close(out, expected, rtol=1e-6, atol=3e-38, equal_nan=True)


def test_tied_maxima_share_the_gradient_and_nan_spreads(device):
    x = torch.tensor([[1.0], [1], [0], [torch.nan]], device=device, requires_grad=True)
    edges = torch.tensor([[0, 1, 2, 2, 3], [0, 0, 0, 1, 1]], device=device)
    out = gf.aggregate(edges, lambda a, b, _: a * b, "max", source=x, target=x.new_ones(3, 1))
    assert_close(out, torch.tensor([[1], [torch.nan], [0]]))
    assert_close(torch.autograd.grad(out[0], x)[0][:2], torch.tensor([[0.5], [0.5]]))


def test_a_node_without_edges_spoils_no_gradient(device):
    x = torch.tensor([[2.0], [0.0], [torch.nan]], device=device, requires_grad=True)
    scale, edges = x.new_ones(1, requires_grad=True), torch.tensor([[0], [1]], device=device)
    out = gf.aggregate(edges, lambda x_j, *_: scale / x_j, source=x)
    assert [g.flatten().tolist() for g in torch.autograd.grad(out.sum(), (x, scale))] == [
        [-0.25, 0, 0],
        [0.5],
    ]


@pytest.mark.parametrize("name", ["gen", "pna", "mlp", "edge conv"])
@pytest.mark.parametrize("count", [0, 1, 6])
def test_no_edge_one_edge_and_as_many_as_columns(name, count, device):
    edges = graph_with_hubs()[:, :count]
    check_against_reference(*problem(CASES[name], edges, 6, torch.float64, device))


@pytest.mark.parametrize("name", ["gen", "pna", "edge conv"])
def test_second_derivatives(name, cpp):
    call, *inputs = problem(CASES[name], graph_with_hubs(5), 4, torch.float64)

    def force(api, *inputs):
        energy = call(api, *inputs).square().sum()
        return torch.autograd.grad(energy, inputs[0], create_graph=True)[0]

    check_against_reference(force, *inputs)


def with_gradients(call, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    out = call(gf, *inputs)
    return [out, *torch.autograd.grad(out.relu_().square().sum(), inputs, materialize_grads=True)]


@pytest.mark.parametrize("name", ["gen", "pna", "look up"])
def test_the_bits_do_not_depend_on_the_threads(name, cpp, set_threads):
    def run(threads):
        set_threads(threads)
        return with_gradients(*case)

    case = problem(CASES[name], graph_with_hubs(9000), 16, torch.float32)
    assert all(map(torch.equal, run(1), run(3)))


DROPPING = Case(lambda x_j, x_i, e, w, _: F.dropout(x_j + e @ w, 0.3) * gf.dropout(x_i, 0.2))


def test_dropout_has_one_mask_on_every_back_end_and_in_backward(backend, device):
    call, *inputs = problem(DROPPING, graph_with_hubs(20), 6, torch.float64, device)
    with chunks_taken() as chunks:
        found = with_gradients(call, *inputs)
    assert chunks.called == (backend == "torch")
    with gf.use_backend("torch"):
        for one, other in zip(found, with_gradients(call, *inputs), strict=True):
            assert_close(one, other)
    loops = torch.arange(400, device=device).expand(2, -1)
    x = torch.ones(400, 20, device=device, requires_grad=True)
    out, again = (gf.aggregate(loops, lambda x, *_: F.dropout(x, 0.2), source=x) for _ in range(2))
    assert out.unique().tolist() == [0, 1.25]
    assert 0.18 < (out == 0).double().mean() < 0.22
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    assert not torch.equal(out, again)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant, cpp):
    call, *inputs = problem(DROPPING, graph_with_hubs(20), 6, torch.float64)
    leaves = [x.clone().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    checkpoint(call, gf, *leaves, use_reentrant=reentrant).relu().square().sum().backward()
    for leaf, expected in zip(leaves[:4], with_gradients(call, *inputs)[1:], strict=False):
        assert_close(leaf.grad, expected)


def test_compiled_code_stays_fused(cpp):
    call, *inputs = problem(CASES["gine"], graph_with_hubs(20), 6, torch.float64)
    with chunks_taken() as chunks:
        found = with_gradients(torch.compile(call, backend="aot_eager"), *inputs)
    assert not chunks.called
    assert all(map(torch.equal, found, with_gradients(call, *inputs)))


@pytest.mark.parametrize("name", ["mlp", "edge conv"])
def test_autocast_and_inference_mode(name, cpp):
    case = CASES[name]._replace(reduce="mean")
    call, *inputs = problem(case, graph_with_hubs(20), 8, torch.float32)
    with torch.inference_mode():
        assert_close(call(gf, *inputs), call(gf.reference, *inputs))
    with torch.autocast("cpu"):
        out = call(gf, *(x.requires_grad_() for x in inputs))
    assert out.dtype == torch.bfloat16
    expected = call(gf.reference, *inputs)
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(y.sum(), inputs[0])[0] for y in (out, expected)), out.dtype)


def test_what_it_closes_over_is_read_in_each_call_and_kept_for_backward(cpp):
    x, edges = torch.randn(S, 4, dtype=torch.float64, requires_grad=True), random_edges(S, 50)

    def run(api):
        h, factor = x, 1.0

        def message(x_j, x_i, _):
            return (factor * x_j * x_i).tanh()

        for factor in (0.5, 2.0):  # noqa: B007
            h = api.aggregate(edges, message, source=h, target=h)
        return h, torch.autograd.grad(h.sum(), x)[0]

    for one, other in zip(run(gf), run(gf.reference), strict=True):
        assert_close(one, other)


@pytest.mark.parametrize("name", ["gine", "gen", "mlp", "edge conv"])
def test_nothing_is_saved_for_each_edge_and_column(name, cpp):
    edges, sizes = graph_with_hubs(), []
    call, *inputs = problem(CASES[name], edges, 16, torch.float32)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()), lambda _: None
    ):
        call(gf, *(x.requires_grad_() for x in inputs))
    assert 0 < max(sizes) <= inputs[2].numel()


@pytest.mark.parametrize("name", ["cpp", "torch"])
def test_a_hub_does_not_drift(name, monkeypatch):
    monkeypatch.undo()
    x, edges = torch.full((1, 2), 0.1, requires_grad=True), torch.zeros(2, 10**6, dtype=torch.int32)
    scale = torch.ones(2, requires_grad=True)
    with gf.use_backend(name):
        out = gf.aggregate(edges, lambda a, b, _: (a + b) * scale, "mean", source=x, target=x)
    for found, expected in zip(
        (out, *torch.autograd.grad(out.sum(), (x, scale))), (0.2, 2, 0.2), strict=True
    ):
        assert (found / expected - 1).abs().max() < TOLERANCE[torch.float32]


def test_tuples_of_inputs_and_the_count_of_targets(cpp):
    edges, x = graph_with_hubs(5), torch.randn(S, 2)
    matrix = torch.sparse_coo_tensor(edges.flip(0), torch.ones(edges.shape[1]), (T, S))

    def run(graph, **sizes):
        return gf.aggregate(graph, lambda pair, *_: pair[0] * pair[1], source=(x, x), **sizes)

    expected = gf.spmm(edges, x * x)
    assert_close(run(edges), expected)
    for out in (run(edges, num_targets=T), run(matrix), run(gf.Graph(edges, num_nodes=(S, T)))):
        assert_close(out, expected[:T])


def test_a_number_is_compared_in_the_dtype_of_the_tensor(cpp):
    edges, x = random_edges(S, 50), torch.ones(S, 40, dtype=torch.float64)
    tenths = torch.full((50, 40), 0.1)  # a little more than the float64 0.1
    out = gf.aggregate(
        edges, lambda x_j, _, e: (x_j * 0 + e).where(e > 0.1, 0), source=x, edge=tenths
    )
    assert not out.any()


@pytest.mark.parametrize("name", ["gine", "gen", "gated", "mlp", "edge conv", "in place"])
def test_a_call_keeps_no_tensor_alive_even_without_the_collector(name, cpp):
    call, *inputs = problem(CASES[name], graph_with_hubs(20), 6, torch.float64)
    with_gradients(call, *inputs)  # torch's first imports make cycles that hold the stack
    gc.disable()
    try:
        copies = [x.requires_grad_() * 1 for x in inputs]
        loss = call(gf, *copies).sum()
        loss.backward()
        watched = [weakref.ref(x) for x in copies]
        del copies
        assert [one() is None for one in watched] == [True] * len(watched)
    finally:
        gc.enable()


def test_ctrl_c_stops_the_kernel(cpp, monkeypatch):
    from graphfuse._ops.aggregate import cpp as kernels

    def message(x_j, x_i, _):
        for _ in range(20):
            x_j = (x_j * x_i).tanh()
        return x_j

    def interrupted(*arguments):
        threading.Timer(0.05, _thread.interrupt_main).start()
        kernel(*arguments)

    def poisoned(like, *shape, dtype):
        outs.append(torch.full(shape, torch.nan, dtype=dtype))
        return outs[-1]

    kernel, outs, x = kernels._aggregate, [], torch.ones(4000, 2048)
    monkeypatch.setattr(kernels, "_aggregate", interrupted)
    monkeypatch.setattr(kernels, "empty", poisoned)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with pytest.raises(KeyboardInterrupt):
            gf.aggregate(random_edges(4000, 10**6), message, source=x, target=x)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert outs[0].isnan().any()


def added(x):
    return torch.nn.functional.linear(x, torch.ones(1, x.shape[1])).relu()


@pytest.mark.parametrize(
    ("message", "target", "edge", "expected"),
    [
        (lambda j, i, e: added((i + e).float()), (1.7e9 + 10, torch.double), (-1.7e9, None), 10),
        (lambda j, i, e: j * (e.float() <= i), (0.7, torch.float), (0.7, torch.double), 1),
        (lambda j, i, e: j * (e.bfloat16() == i), (0.7, torch.bfloat16), (0.7, torch.float), 1),
        (lambda j, i, e: added(torch.cat([j, i + e], 1)), (1, torch.bool), (1, None), 2),
        (lambda j, i, e: added(torch.cat([j, i + e], 1)), (200, torch.uint8), (200, None), 145),
    ],
)
def test_a_dtypes_own_arithmetic_holds(message, target, edge, expected):
    source, edges = torch.ones(1, 1), torch.zeros(2, 1, dtype=torch.int64)
    target, edge = (torch.tensor([[x]], dtype=dtype or target[1]) for x, dtype in (target, edge))
    assert gf.aggregate(edges, message, source=source, target=target, edge=edge) == expected


def test_the_rows_do_not_depend_on_an_earlier_call():
    edges = torch.tensor([[0, 1, 2], [1, 2, 0]])
    gf.spmm(edges, torch.ones(10, 1))
    assert gf.aggregate(edges, lambda j, i, e: e, edge=torch.ones(3, 1)).shape == (3, 1)


def test_a_target_without_edges_passes_no_gradient_to_the_last_linear_map(device):
    edges, x = random_edges(9, 50).to(device), torch.randn(10, 4, device=device)
    lin, gradients = torch.nn.Linear(4, 4).to(device), []
    for api in (gf, gf.reference):
        out = api.aggregate(edges, lambda a, b, e: lin(a * b), source=x, target=x)
        loss = (out / edges[1].bincount(minlength=10)[:, None])[:9].nan_to_num().sum()
        gradients.append(torch.autograd.grad(loss, [*lin.parameters()]))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("clamp", [torch.clamp_min, torch.clamp_max])
def test_a_nan_in_the_bound_of_a_clamp_spreads(device, clamp):
    edges, x = random_edges(9, 50).to(device), torch.randn(9, 4, device=device)
    ours, theirs = (
        api.aggregate(edges, lambda a, b, e: clamp(a, b.log()), source=x, target=x)
        for api in (gf, gf.reference)
    )
    assert theirs.isnan().any()
    torch.testing.assert_close(ours, theirs, equal_nan=True)
