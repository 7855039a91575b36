"""vmap works. Forward-mode AD and torch.func's derivatives are left to the reference."""

import pytest
import torch
from op_cases import D, E, N, assert_same_with_gradients, each_call, sample, weights

import graphfuse as gf
from support import assert_close, features, random_edges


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
        return lib.propagate(x, gf.Graph(edges).with_weights(weight)).sin().sum()

    expected = torch.autograd.grad(loss(weight, gf), weight)[0]
    assert_close(torch.func.jacfwd(loss)(weight.detach(), gf.reference), expected)


@each_call
def test_the_reference_serves_torch_func(call):
    x, edges = sample(), random_edges(N, E)
    found = torch.func.grad(lambda x: call(gf.reference, x, edges).sin().sum())(x.detach())
    assert_close(found, torch.autograd.grad(call(gf, x, edges).sin().sum(), x)[0])
