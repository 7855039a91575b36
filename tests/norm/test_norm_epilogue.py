"""ResNorm with an activation and dropout in its passes."""

import pytest
import torch

import graphfuse as gf
from graphfuse._ops.dropout.spec import ACTIVATIONS
from support import DTYPES, assert_close, check_against_reference, features, random_edges, seeded


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_the_reference(device, dtype, activation):
    call = seeded(lambda lib, x: lib.resnorm(x, activation=activation, dropout=0.3))
    check_against_reference(call, features(37, 47, dtype=dtype, device=device))


@pytest.mark.parametrize("shape", [(0, 4), (1, 4), (9, 1), (9, 3), (3, 1433), (2, 9, 16)])
@pytest.mark.parametrize("p", [0.0, 0.5])
def test_any_shape(device, shape, p):
    call = seeded(lambda lib, x: lib.resnorm(x, activation="elu", dropout=p, node_dim=-2))
    check_against_reference(call, features(*shape, dtype=torch.float64, device=device))


def test_with_batch_and_node_dim(device):
    options = {"activation": "relu", "dropout": 0.3, "node_dim": 0, "shift": False}
    batch = torch.arange(20, device=device) % 3
    call = seeded(lambda lib, x: lib.resnorm(x, batch, 3, **options))
    check_against_reference(call, features(20, 12, device=device).view(20, 3, 4))


def test_is_the_two_functions_in_turn(device):
    x = features(50, 21, device=device)
    fused = seeded(gf.resnorm)(x, activation="relu", dropout=0.3)
    assert torch.equal(fused, seeded(gf.dropout)(gf.resnorm(x), 0.3, activation="relu"))


def test_a_nan_is_not_hidden_and_stays_in_its_graph(device):
    x, batch = features(8, 5, device=device), torch.arange(8, device=device) // 4
    x[0, 0] = torch.nan
    out = gf.resnorm(x, batch, 2, activation="relu", dropout=0.5)
    assert out[:4].isnan().all()
    assert out[4:].isfinite().all()


def test_the_result_may_be_changed_in_place():
    call = seeded(lambda lib, x: lib.resnorm(x, activation="relu", dropout=0.3).sub_(1))
    check_against_reference(call, features(9, 5))


def test_only_x_is_saved():
    x, sizes = features(100, 60).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        gf.resnorm(x, activation="relu", dropout=0.5)
    assert [size for size in sizes if size > 3 * len(x)] == [x.numel()]


def test_second_derivatives():
    x = features(5, 4, dtype=torch.float64).requires_grad_()
    line = seeded(lambda x: gf.resnorm(x, activation="gelu", dropout=0.3))
    assert torch.autograd.gradgradcheck(line, x)
    first = [torch.autograd.grad(line(x).sum(), x, create_graph=kept)[0] for kept in (True, False)]
    assert_close(*first)


def test_the_module_drops_only_in_training():
    x, norm = features(9, 5), gf.FusedResNorm(5, activation="relu", dropout=0.3)
    assert torch.equal(seeded(norm)(x), seeded(gf.resnorm)(x, activation="relu", dropout=0.3))
    assert torch.equal(norm.eval()(x), gf.resnorm(x).relu())
    assert "activation='relu', dropout=0.3" in repr(norm)


def test_with_running_statistics():
    x = features(9, 5).requires_grad_()
    with_elu, bare = (
        gf.FusedResNorm(activation=name, track_running_stats=True) for name in ("elu", None)
    )
    for norm in (with_elu, bare):
        norm(2 * x)
        norm.eval()
    outs = with_elu(x), torch.nn.functional.elu(bare(x))
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.sum(), x)[0] for out in outs))


@pytest.mark.parametrize("shape", [(30, 7), (2, 30, 7)])
def test_after_the_last_step_of_a_propagation(device, shape):
    edges, options = random_edges(30, 90, device=device), {"activation": "gelu", "dropout": 0.3}
    x = features(*shape, device=device)
    function = seeded(lambda lib, x: lib.gcn_plus_resnorm(x, edges, K=2, **options))
    check_against_reference(function, x)
    layer = gf.FusedGCNPlus(2, norm=gf.FusedResNorm(**options))
    assert torch.equal(seeded(layer)(x, edges), function(gf, x))
    assert layer.eval()(x, edges).all()


@pytest.mark.parametrize("options", [{"activation": "relu"}, {"dropout": 0.5}])
def test_every_step_is_refused(options):
    x, edges = features(30, 7), random_edges(30, 90)
    for lib in (gf, gf.reference):
        with pytest.raises(ValueError, match="every_step=True"):
            lib.gcn_plus_resnorm(x, edges, K=2, every_step=True, **options)
    with pytest.raises(ValueError, match="every_step=True"):
        gf.FusedGCNPlus(2, norm=gf.FusedResNorm(**options), every_step=True)
