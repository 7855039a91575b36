"""A call of each op, and a model that holds the modules."""

import pytest
import torch

import graphfuse as gf
from support import assert_close, features

N, E, D = 12, 40, 5

# Each takes the library or its reference, x, and a graph.
CALLS = {
    "node_stats": lambda lib, x, graph: torch.stack(lib.node_stats(x)),
    "resnorm": lambda lib, x, graph: lib.resnorm(x),
    "resnorm with batch": lambda lib, x, graph: lib.resnorm(x, parity(x), 2),
    "resnorm with GELU": lambda lib, x, graph: lib.resnorm(x, activation="gelu"),
    "activation": lambda lib, x, graph: lib.dropout(x, 0.0, activation="elu"),
    "ReLU": lambda lib, x, graph: lib.dropout(x, 0.0, activation="relu"),
    "step": lambda lib, x, graph: lib.gcn_plus_step(x, x.sin(), graph, repulsion=0.1),
    "gcn_plus": lambda lib, x, graph: lib.gcn_plus(x, graph, K=2, repulsion=0.1),
    "last step": lambda lib, x, graph: lib.gcn_plus_resnorm(x, graph, K=2),
    "every step": lambda lib, x, graph: lib.gcn_plus_resnorm(x, graph, K=2, every_step=True),
    "propagate": lambda lib, x, graph: lib.propagate(x, graph, (0.5, 0.0, -1.0)),
    "filter": lambda lib, x, graph: lib.propagate(x, graph, x[:3].sin()),
    "spmm mean": lambda lib, x, graph: lib.spmm(graph, x, "mean"),
    "spmm max": lambda lib, x, graph: lib.spmm(graph, x, "max"),
    "attention": lambda lib, x, graph: attention(lib, x, graph),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def attention(lib, x, graph):
    edges = graph._edges if isinstance(graph, gf.Graph) else graph  # it refuses weights
    return lib.gatv2(x[:, None], x.sin()[:, None], x[:1], edges)[:, 0]


def parity(x):
    return torch.arange(x.shape[-2], device=x.device) % 2


def every_call(lib, x, graph):
    return torch.cat([call(lib, x, graph).flatten() for call in CALLS.values()])


def sample(num_nodes=N, device="cpu"):
    return features(num_nodes, D, dtype=torch.float64, device=device).requires_grad_()


def weights(device="cpu"):
    return (torch.rand(E, dtype=torch.float64, device=device) + 0.5).requires_grad_()


def assert_same_with_gradients(actual, expected, inputs):
    assert_close(actual, expected)
    grad = torch.randn_like(expected)
    found, wanted = (torch.autograd.grad(out, inputs, grad) for out in (actual, expected))
    for one, other in zip(found, wanted, strict=True):
        assert_close(one, other, what="gradient")


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lin = torch.nn.Linear(D, D, dtype=torch.float64)
        self.smooth = gf.FusedGCNPlus(2, repulsion=0.1, norm=gf.FusedResNorm(), **options)
        self.norm = gf.FusedResNorm(D)

    def forward(self, x, graph, weight=None, batch=None, batch_size=None):
        x = self.smooth(self.lin(x), graph, weight, batch, batch_size)
        return self.norm(x.tanh(), batch, batch_size)
