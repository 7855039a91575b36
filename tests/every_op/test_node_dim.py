"""`node_dim`, and the advice to pass it."""

import pytest
import torch
from op_cases import E, N, assert_same_with_gradients, parity

import graphfuse as gf
from support import features, random_edges

EDGES = random_edges(N, E)
BATCH = {"batch": parity(torch.ones(N, 1)), "batch_size": 2}
CALLS = {
    "resnorm": lambda lib, x, **axis: lib.resnorm(x, **BATCH, **axis),
    "step": lambda lib, x, **axis: lib.gcn_plus_step(x, x.sin(), EDGES, **axis),
    "gcn_plus": lambda lib, x, **axis: lib.gcn_plus(x, EDGES, K=2, repulsion=0.1, **BATCH, **axis),
    "last step": lambda lib, x, **axis: lib.gcn_plus_resnorm(x, EDGES, K=2, **axis),
    "every step": lambda lib, x, **axis: lib.gcn_plus_resnorm(
        x, EDGES, K=2, every_step=True, **axis
    ),
    "propagate": lambda lib, x, **axis: lib.propagate(x, EDGES, (1.0, 2.0), **axis),
    "norm module": lambda _, x, **axis: gf.FusedResNorm(6, **axis)(x),
    "layer": lambda _, x, **axis: gf.FusedGCNPlus(2, norm=gf.FusedResNorm(6), **axis)(x, EDGES),
}
each_library = pytest.mark.parametrize("lib", [gf, gf.reference], ids=["fused", "reference"])


@each_library
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_axes_after_node_dim_are_one_nodes_features(lib, call):
    for leading, node_dim in [((), 0), ((), -3), ((2,), 1)]:
        x = features(*leading, N, 3, 2, dtype=torch.float64).mT.requires_grad_()
        expected = call(gf.reference, x.flatten(-2), node_dim=-2).view(x.shape)
        assert_same_with_gradients(call(lib, x, node_dim=node_dim).relu_(), expected.relu(), [x])


@each_library
def test_node_stats_has_one_value_for_each_node(lib):
    x = features(N, 2, 3)
    torch.testing.assert_close(lib.node_stats(x, node_dim=0), lib.node_stats(x.flatten(1)))


@each_library
def test_a_node_dim_that_leaves_no_features_is_refused(lib):
    for node_dim in (-1, 2, 3, -4):
        with pytest.raises(ValueError, match="node_dim must name an axis of x before the last"):
            lib.resnorm(features(N, 2, 3), node_dim=node_dim)
    with pytest.raises(TypeError, match="node_dim must be an integer"):
        lib.resnorm(features(N, 2, 3), node_dim=-2.0)
    with pytest.raises(ValueError, match="D >= 1"):
        lib.resnorm(features(N, 0, 3), node_dim=0)


@pytest.mark.parametrize(
    "norm",
    [gf.resnorm, gf.reference.resnorm, gf.node_stats, gf.reference.node_stats, gf.FusedResNorm()],
)
@pytest.mark.parametrize("shape", [(100, 8, 4), (3, 100, 4), (2, 3, 5, 4)], ids=str)
def test_more_than_two_axes_need_node_dim(norm, shape):
    with pytest.raises(ValueError, match="node_dim must say which axis holds the nodes"):
        norm(features(*shape))


@each_library
def test_errors_about_heads_advise_node_dim(lib):
    x = features(N, 2, 3)
    for attempt in [
        lambda: lib.propagate(x, EDGES),
        lambda: lib.gcn_plus(x, gf.Graph(EDGES, num_nodes=N), K=1),
        lambda: lib.resnorm(x, **BATCH),
        lambda: gf.FusedResNorm(6)(x),
    ]:
        with pytest.raises(ValueError, match="node_dim=0") as caught:
            attempt()
        assert "isolated" not in str(caught.value)


def test_a_layer_and_its_norm_must_name_one_axis():
    norm, x = gf.FusedResNorm(node_dim=0), features(N, N, 3)
    assert gf.FusedGCNPlus(1, norm=norm, node_dim=-3)(x, EDGES).shape == x.shape
    with pytest.raises(ValueError, match="pass node_dim to FusedGCNPlus"):
        gf.FusedGCNPlus(1, norm=norm)(x, EDGES)
