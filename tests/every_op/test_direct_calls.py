"""Eager calls skip the dispatcher. What it would have done for them must still be done."""

import pytest
import torch
from op_cases import E, N, assert_same_with_gradients, each_call, sample, weights
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import graphfuse as gf
from graphfuse._graph import snapshots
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


@pytest.mark.parametrize("call", [gf.resnorm, lambda x: torch.stack(gf.node_stats(x))])
def test_a_tangent_on_the_incoming_gradient_is_refused(call):
    x = sample()
    out = call(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.autograd.grad(out, x, forward_ad.make_dual(out.detach(), out.detach()))


def test_a_checkpoint_may_run_again_outside_the_mode_that_it_ran_in():
    x, edges, weight = sample(), random_edges(N, E), weights()
    layer = gf.FusedGCNPlus(2)
    with OpNames():
        out = checkpoint(layer, x, edges, weight, use_reentrant=False)
    assert_same_with_gradients(out, layer(x, edges, weight), [x, weight])


def test_under_a_mode_backward_still_finds_the_layout(monkeypatch):
    taken, take = [], snapshots.take_structure
    monkeypatch.setattr(snapshots, "take_structure", lambda *a: taken.append(1) or take(*a))
    with OpNames(), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        gf.gcn_plus(sample(), random_edges(N, E), K=2).sum().backward()
    assert len(taken) == 1


def test_no_steps_save_no_input():
    x = sample()
    h = x * 1
    h += gf.gcn_plus_resnorm(h, random_edges(N, E), K=0, every_step=True)
    assert torch.equal(torch.autograd.grad(h.sum(), x)[0], torch.full_like(x, 2))
