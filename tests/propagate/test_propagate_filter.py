"""Coefficients in a tensor: learnt, or one for each column."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import graphfuse as gf
from graphfuse._ops.propagate import polynomial
from support import DTYPES, assert_close, check_against_reference, features, random_edges

N, E, D = 20, 70, 5
each_shape = pytest.mark.parametrize("shape", [(4,), (4, D)], ids=["shared", "by column"])
each_library = pytest.mark.parametrize("lib", [gf, gf.reference], ids=["fused", "reference"])


@pytest.fixture
def edges(device):
    return random_edges(N, E, device=device)


def positive(*shape, device="cpu", dtype=torch.float64):
    return (0.5 + torch.rand(shape)).to(device, dtype)


@each_library
@each_shape
def test_it_is_the_sum_of_dense_powers(lib, shape):
    x, edges = features(N, D, dtype=torch.float64), random_edges(N, E)
    coefficients = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    matrix = gf.reference.propagate(torch.eye(N, dtype=torch.float64), edges)
    hops = torch.stack([matrix.matrix_power(k) @ x for k in range(4)])
    out, grad = lib.propagate(x, edges, coefficients), torch.randn_like(x)
    assert_close(out, (coefficients.view(4, 1, -1) * hops).sum(0))
    expected = (hops * grad).sum(1 if len(shape) == 2 else (1, 2))
    assert_close(torch.autograd.grad(out, coefficients, grad)[0], expected)


@each_shape
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_with_learnt_weights_in_every_dtype(device, edges, shape, dtype):
    like = {"device": device, "dtype": dtype}
    check_against_reference(
        lambda lib, x, c, w: lib.propagate(x, edges, c, edge_weight=w),
        *(features(N, D, **like), positive(*shape, **like), positive(E, **like)),
    )


@each_shape
def test_leading_axes_and_heads(device, edges, shape):
    x, c = features(2, N, D, 1, dtype=torch.float64, device=device), positive(*shape, device=device)
    check_against_reference(lambda lib, x, c: lib.propagate(x, edges, c, node_dim=1).relu_(), x, c)


@pytest.mark.parametrize("values", [[0.0], [0.0, 0.0], [0.0, 1.0, 0.0, 0.0], [2.0, -1.0]], ids=str)
def test_zero_coefficients_get_a_gradient(device, edges, values):
    x, weight = features(N, D, dtype=torch.float64, device=device), positive(E, device=device)
    c = x.new_tensor(values).requires_grad_()
    assert torch.autograd.grad(gf.propagate(x, edges, c).sum(), c)[0].all()
    check_against_reference(
        lambda lib, x, c, w: lib.propagate(x, edges, c, edge_weight=w), x, c, weight
    )


@pytest.mark.parametrize("shape", [(0, D), (0, N, D), (1, D)], ids=str)
def test_few_nodes(device, shape):
    edges = torch.zeros(2, 0, dtype=torch.int64, device=device)
    x, c = features(*shape, device=device), positive(3, D, device=device, dtype=torch.float32)
    check_against_reference(lambda lib, x, c: lib.propagate(x, edges, c), x, c)


@each_shape
def test_second_derivatives(shape):
    edges = random_edges(N, E)
    inputs = [x.requires_grad_() for x in (positive(2, N, D), positive(*shape), positive(E))]
    assert torch.autograd.gradgradcheck(
        lambda x, c, w: gf.propagate(x, edges, c, edge_weight=w), inputs, fast_mode=True
    )


@pytest.mark.parametrize("backend", ["cpp", "torch"], indirect=True)
@pytest.mark.parametrize("shape", [(3,), (3, 37)], ids=str)
def test_any_thread_count_and_strides_give_the_same_bits(backend, shape):
    x, edges, c = features(3001, 37), random_edges(3001, 9000), torch.randn(shape)

    def run(threads, x, c):
        torch.set_num_threads(threads)
        out = gf.propagate(x.requires_grad_(), edges, c.requires_grad_())
        return out, *torch.autograd.grad(out, (x, c), x.detach())

    threads = torch.get_num_threads()
    try:
        strided = x.T.contiguous().T, torch.stack([c, c], -1)[..., 0]
        assert all(map(torch.equal, run(1, x, c), run(3, *strided)))
    finally:
        torch.set_num_threads(threads)


@each_shape
def test_the_matrices_that_it_allocates_do_not_grow_with_k(monkeypatch, shape):
    allocate, counts = polynomial.empty, []
    monkeypatch.setattr(polynomial, "empty", lambda x: counts.append(len(x)) or allocate(x))
    x, edges = features(N, D).requires_grad_(), random_edges(N, E)

    def matrices(K):
        counts.clear()
        gf.propagate(x, edges, torch.rand(K + 1, *shape[1:], requires_grad=True)).sum().backward()
        return counts.count(N)

    assert 0 < matrices(3) == matrices(12)


def test_coefficients_on_an_accelerator_are_never_read_by_the_host():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.name())
            return op(*args, **(kwargs or {}))

    seen, x, edges = [], features(N, D, device="meta"), random_edges(N, E, device="meta")
    with Names():
        assert gf.propagate(x, edges, torch.ones(3, device="meta")).shape == x.shape
    assert "graphfuse::polynomial" in seen


@pytest.mark.parametrize("learns", [True, False])
def test_an_exported_program_follows_its_coefficients(learns):
    class Filter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.c = torch.nn.Parameter(torch.rand(3), requires_grad=learns)

        def forward(self, x, edges):
            return gf.propagate(x, edges, self.c)

    sizes = {0: torch.export.Dim("nodes", min=2)}, {1: torch.export.Dim("edges", min=2)}
    example = features(N, D), random_edges(N, E)
    program = torch.export.export(Filter(), example, dynamic_shapes=sizes, strict=False).module()
    model, other = Filter(), (features(N + 1, D), random_edges(N + 1, E + 1))
    program.load_state_dict(model.state_dict())
    assert_close(program(*other), model(*other))


@each_library
def test_refusals(lib):
    x, edges, one = features(N, D), random_edges(N, E), torch.ones((), requires_grad=True)
    for error, message, coefficients in [
        (ValueError, r"\[K \+ 1, D\] with D = 5", torch.ones(3, D + 1)),
        (ValueError, r"\[K \+ 1, D\] with D = 5", torch.ones(3, D, D)),
        (ValueError, r"got \[0\]", one.expand(0)),
        (ValueError, "device meta", one.to("meta").expand(3)),
        (TypeError, "real", torch.ones(3, D, dtype=torch.complex64)),
        (TypeError, "torch.stack", [one, one]),
    ]:
        with pytest.raises(error, match=message):
            lib.propagate(x, edges, coefficients)
