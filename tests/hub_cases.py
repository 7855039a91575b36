"""One target of four million equal terms, whose rounding errors do not cancel."""

import torch

import graphfuse as gf

DEGREE = 4_000_000
ROW = torch.tensor([0.1, 1 / 3, 0.7, 1.0001])


def _gat(x, graph):
    return gf.gat(x[:, None], 0.3 * x[:, :1], x[:, :1], graph)[:, 0]


def _dot(x, graph):
    return gf.dot_attention(*[x[:, None]] * 3, graph)[:, 0]


# Each is a mean over the edges.
MEANS = {
    "spmm": lambda x, graph: gf.spmm(graph, x, "mean"),
    "propagate": lambda x, graph: gf.propagate(x, graph, normalization="rw", self_loops=False),
    "two steps": lambda x, graph: gf.propagate(
        x, graph, (0, 1, 1e-9), normalization="rw", self_loops=False
    ),
    "gat": _gat,
    "dot_attention": _dot,
}


def errors(mean):
    """Relative RMS, of a star's hub; and of the gradient of a source that sends every message."""
    star = torch.stack([torch.arange(1, DEGREE + 1), torch.zeros(DEGREE, dtype=torch.int64)])
    x = ROW.repeat(DEGREE + 1, 1).requires_grad_()
    hub = mean(x.detach(), star)[0]
    (grad,) = torch.autograd.grad(mean(x, star.flip(0)), x, x.detach())
    return [float((found - ROW).norm() / ROW.norm()) for found in (hub, grad[0] / DEGREE)]
