"""Eager calls skip the dispatcher. What it would have done for them must still be done."""

import pytest
import torch
from op_cases import E, N, assert_same_with_gradients, each_call, sample
from torch.utils._python_dispatch import TorchDispatchMode

import graphfuse as gf
from support import assert_close, random_edges


class OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += [op.name()] * (op.namespace == "graphfuse")
        return op(*args, **(kwargs or {}))


@each_call
def test_a_mode_that_begins_after_forward_sees_the_backward_ops(call):
    x, edges = sample(), random_edges(N, E)
    out = call(gf, x, edges).sin().sum()
    with OpNames() as mode:
        (found,) = torch.autograd.grad(out, x)
    assert mode.seen
    assert all(name.endswith("_backward") for name in mode.seen)
    assert_close(found, torch.autograd.grad(call(gf.reference, x, edges).sin().sum(), x)[0])


@each_call
def test_a_view_that_is_negated_only_by_a_flag(call):
    x, edges = sample(), random_edges(N, E)
    negated = torch._neg_view(x)
    assert negated.is_neg()
    assert_same_with_gradients(call(gf, negated, edges), call(gf.reference, -x, edges), [x])


@each_call
def test_a_gradient_that_is_zero_only_by_a_flag(call):
    x = sample()
    (found,) = torch.autograd.grad(call(gf, x, random_edges(N, E)).sgn().sum(), x)
    assert torch.equal(found + 1, torch.ones_like(x))


@pytest.mark.parametrize("call", [gf.resnorm, lambda x: gf.gcn_plus(x, random_edges(N, E), K=2)])
def test_a_batch_of_gradients(call):
    x = sample()
    out = call(x)
    grads = torch.randn(3, *out.shape, dtype=x.dtype)
    (found,) = torch.autograd.grad(out, x, grads, retain_graph=True, is_grads_batched=True)
    expected = [torch.autograd.grad(out, x, grad, retain_graph=True)[0] for grad in grads]
    assert_close(found, torch.stack(expected))


@pytest.mark.parametrize(
    "edit", [torch.Tensor.detach, lambda batch: batch.data], ids=["op", "data"]
)
def test_a_batch_that_is_edited_while_an_earlier_call_holds_it(edit):
    x, batch = sample(), torch.arange(N) % 2
    earlier = gf.resnorm(x, batch, 2)
    edit(batch).copy_(torch.arange(N) // (N // 2))
    later = gf.resnorm(x, batch, 2)
    assert not torch.equal(earlier, later)
    assert_same_with_gradients(later, gf.reference.resnorm(x, batch.clone(), 2), [x])
