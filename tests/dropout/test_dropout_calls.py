"""`accelerate(dropout=True)` and the calls of F.dropout."""

import copy
import inspect
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import graphfuse as gf
from graphfuse._core import compat


def drop(x):
    return functional.dropout(x, 0.5)


class Calling(nn.Module):
    def __init__(self, function=drop):
        super().__init__()
        self.function = function

    def forward(self, x, scale=1):
        return self.function(x) * scale


def accelerated(function=drop):
    return gf.accelerate(Calling(function), dropout=True)


def seeded(function, x=None):
    torch.manual_seed(3)
    return function(torch.ones(40, 50) if x is None else x)


def is_ours(function):
    out, ours, torchs = seeded(function), seeded(gf.dropout), seeded(drop)
    assert out.equal(ours) != out.equal(torchs)
    return out.equal(ours)


def test_a_call_in_forward_is_fused_and_no_other():
    model = accelerated()
    for function in (model, model.forward, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert is_ours(function)
    for function in (drop, Calling(), model.function, model.eval()):
        assert not is_ours(function)
    assert inspect.signature(model.forward) == inspect.signature(Calling().forward)


def test_a_forward_that_the_model_holds_itself():
    model = Calling()
    model.forward = drop
    assert is_ours(gf.accelerate(model, dropout=True))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_nothing_stays_behind_after_an_exception(error):
    def fail(x):
        raise error

    with pytest.raises(error):
        seeded(accelerated(fail))
    assert not is_ours(drop)


def test_another_thread_is_not_affected():
    found = []

    def meanwhile(x):
        (thread := threading.Thread(target=lambda: found.append(is_ours(drop)))).start()
        thread.join()
        return seeded(drop, x)

    assert is_ours(accelerated(meanwhile))
    assert found == [False]


def test_torchs_rules_for_the_arguments_hold():
    x = torch.ones(8, 6, 4).permute(2, 0, 1)
    assert seeded(accelerated(), x).stride() == drop(x).stride()
    edited = accelerated(lambda x: functional.dropout(x, p=0.5, inplace=True))(x)
    assert edited.equal(x)
    assert (x == 0).any()
    assert accelerated(lambda x: functional.dropout(x, 0.5, False))(x).equal(x)
    assert not accelerated(lambda x: functional.dropout(x, 1.0))(x).any()
    assert accelerated(lambda x: functional.dropout(input=x))(x).shape == x.shape
    with pytest.raises(ValueError, match="dropout probability"):
        accelerated(lambda x: functional.dropout(x, 1.5))(x)


class Replayed(torch.autograd.Function):
    """As a reversible block does, but with gradients on in its forward."""

    @staticmethod
    def forward(ctx, x):
        ctx.state = torch.get_rng_state()
        with torch.enable_grad():
            return drop(x).detach()

    @staticmethod
    def backward(ctx, grad):
        with torch.random.fork_rng():
            torch.set_rng_state(ctx.state)
            return drop(grad)


REGIONS = {
    "plain": drop,
    "reentrant": lambda x: checkpoint(drop, x, use_reentrant=True),
    "checkpoint": lambda x: checkpoint(drop, x, use_reentrant=False),
    "function": Replayed.apply,
}


@pytest.mark.parametrize("outer", [None, True, False])
@pytest.mark.parametrize("region", REGIONS)
def test_backward_has_forwards_mask(region, outer):
    model = accelerated(lambda x: drop(REGIONS[region](drop(x))))
    x = torch.ones(40, 50, requires_grad=True)
    out = model(x) if outer is None else checkpoint(model, x, use_reentrant=outer)
    out.sum().backward()
    assert out.any()
    assert x.grad.equal(out)


def test_a_pass_without_gradients_can_be_replayed_from_the_generator():
    model = accelerated()
    with torch.no_grad():
        first = seeded(model)
    assert first.equal(seeded(model, torch.ones(40, 50, requires_grad=True)))


def test_the_kernels_take_their_short_way_inside_the_model():
    assert accelerated(lambda x: x * compat.is_eager(x))(torch.ones(1)) == 1


@pytest.mark.parametrize("relu", [functional.relu, torch.relu, torch.Tensor.relu, nn.ReLU()])
def test_a_large_relu_has_torchs_values_and_keeps_no_result(relu):
    x = torch.randn(1024, 1024)
    x[0, :4] = torch.tensor([0, torch.nan, torch.inf, -torch.inf])
    outs = [function(x.requires_grad_()) for function in (accelerated(relu), Calling(relu))]
    grads = [torch.autograd.grad(out, x, x.detach().flip(0))[0] for out in outs]
    torch.testing.assert_close(*outs, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(*grads, rtol=0, atol=0, equal_nan=True)
    assert ["Relu" in out.grad_fn.next_functions[0][0].name() for out in outs] == [False, True]


def test_a_graph_module():
    model = gf.accelerate(torch.fx.symbolic_trace(Calling()), dropout=True)
    for one in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert is_ours(one)
    assert "F.dropout  fused" in gf.summary(model, torch.ones(3))
