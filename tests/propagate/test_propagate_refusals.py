"""Options that are out of range, or that do not fit the graph."""

import pytest
import torch

import graphfuse as gf
from support import features, random_edges

N, E = 20, 60
EDGES = random_edges(N, E)
WEIGHT = 0.5 + torch.arange(E) / E


@pytest.mark.parametrize("api", [gf, gf.reference], ids=["fused", "reference"])
def test_options_of_the_wrong_form_are_refused(api):
    x = features(N, 3)
    with pytest.raises(TypeError, match="alpha must be one number"):
        api.gcn_plus(x, EDGES, K=1, alpha=torch.ones(2))
    for coefficients in (torch.tensor(1.0), {0: 0.5, 2: 0.5}):
        with pytest.raises(TypeError, match="coefficients must be a sequence"):
            api.propagate(x, EDGES, coefficients)
    with pytest.raises(ValueError, match="repulsion"):
        api.gcn_plus(x, EDGES, K=1, beta=0.1, batch=torch.arange(N) % 2)


BAD_OPTIONS = [
    ({"beta": 1 / N}, "1/N = 0.05.*repulsion"),
    ({"beta": -0.1}, "1/N.*repulsion"),
    ({"beta": 0.01, "repulsion": 0.5}, "only one"),
    ({"repulsion": 1.0}, "repulsion"),
    ({"alpha": 0}, "alpha"),
    ({"alpha": torch.tensor(9.0, requires_grad=True)}, "alpha gets no gradient"),
    ({"K": -1}, "K"),
    ({"K": 2.5}, "K"),
    ({"e": 1.1}, "e must"),
    ({"gamma": -0.1}, "gamma"),
    ({"eps": -1}, "eps"),
    *[({name: torch.nan}, name) for name in ("alpha", "beta", "repulsion", "K", "e", "gamma")],
    ({"batch": torch.arange(N), "batch_size": N - 1}, "batch_size"),
    ({"batch": -torch.arange(N)}, "batch"),
    ({"batch": torch.zeros(N)}, "batch must be an int"),
    ({"batch": torch.arange(N - 1)}, "one id for each"),
]


@pytest.mark.parametrize("api", [gf, gf.reference], ids=["fused", "reference"])
@pytest.mark.parametrize(("options", "message"), BAD_OPTIONS, ids=lambda value: str(value)[:24])
def test_bad_options_are_refused(api, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        api.gcn_plus_resnorm(features(N, 3), EDGES, **{"K": 2, **options})


def test_calls_that_do_not_fit_the_graph_are_refused():
    x, graph = features(N, 3), gf.Graph(EDGES, num_nodes=N)
    with pytest.raises(ValueError, match="num_nodes = 20"):
        gf.propagate(x[1:], graph)
    with pytest.raises(ValueError, match="num_nodes"):
        gf.propagate(x[:3], EDGES)
    with pytest.raises(ValueError, match="with_weights"):
        gf.FusedGCNPlus(2)(x, graph, WEIGHT)
    with pytest.raises(ValueError, match="normalization=None"):
        gf.gcn_plus(x, gf.Graph(EDGES, num_nodes=N, normalization=None), K=2, repulsion=0.1)
    with pytest.raises(ValueError, match="smallest positive degree"):
        gf.gcn_plus(x, graph.with_weights(WEIGHT / 1000), K=2, repulsion=0.9)
    with pytest.raises(ValueError, match=r"largest graph.*repulsion"):
        gf.gcn_plus(x, graph, K=2, beta=0.1, batch=torch.arange(N) % 2)
    with pytest.raises(ValueError, match="coefficients"):
        gf.propagate(x, graph, [])
