"""Differentiating a gradient."""

import pytest
import torch
from op_cases import E, N, assert_same_with_gradients, each_call, every_call, sample, weights

import graphfuse as gf
from support import random_edges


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
        out = every_call(lib, x, gf.Graph(edges, num_nodes=N).with_weights(weight))
        gradients = torch.autograd.grad(out.sin().sum(), [x, weight], create_graph=True)
        return sum(gradient.square().sum() for gradient in gradients)

    assert_same_with_gradients(penalty(gf), penalty(gf.reference), [x, weight])
