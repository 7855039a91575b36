"""Grad modes, and running backward more than once."""

from functools import partial

import pytest
import torch
from op_cases import assert_same_with_gradients, each_call
from torch.utils.checkpoint import checkpoint

import graphfuse as gf
from support import check_against_reference, features, random_edges
from training_cases import D, E, N, smooth, with_gradient


@pytest.fixture
def x():
    return features(N, D, dtype=torch.float64)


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


@pytest.mark.skipif(torch.__version__ < "2.5", reason="needs selective checkpointing")
@each_call
def test_selective_checkpointing_of_the_first_call_on_a_graph(x, call):
    """Only the first run lays the graph out, and only the second compares it with its copy."""
    kept, edges = [torch.ops.aten.sin.default], random_edges(N, E)
    contexts = partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, kept)
    x.requires_grad_()
    out = checkpoint(
        lambda x: call(gf, x, edges).sin(), x, use_reentrant=False, context_fn=contexts
    )
    assert_same_with_gradients(out, call(gf.reference, x, edges).sin(), [x])


def test_the_same_inputs_give_the_same_bits(device):
    x, edges = features(N, D, device=device), random_edges(N, E, device=device)
    assert torch.equal(with_gradient(x, edges), with_gradient(x, edges.clone()))
