"""Messages as people write them, and a graph to send them over."""

from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.nn import functional as F

from graphfuse._ops.aggregate import plain
from support import check_against_reference

S, T, FEATURES = 23, 17, 3


class Case(NamedTuple):
    """`message(x_j, x_i, e, w, square)`, where w is [FEATURES, D] and square is [D, D]."""

    message: Callable
    reduce: object = "sum"
    is_fused: bool = True


def heads(x):
    return x.unflatten(-1, (2, -1))


def gen(x_j, x_i, e, w, square):
    m = (x_j + e @ w).relu() + 1e-7
    return square[0, 0].exp() * m, m


def gated(x_j, x_i, e, w, square):
    gate = (x_j + x_i + e @ w).sigmoid()
    return gate * (x_j @ square), gate


def mlp(x_j, x_i, e, w, square):
    first = torch.cat([square, square.t(), w]).t()
    return F.linear(F.linear(torch.cat([x_i, x_j, e], -1), first, w[0]).tanh(), square, w[1])


def edge_conv(x_j, x_i, e, w, square):
    return (torch.cat([x_i, x_j - x_i], 1) @ torch.cat([square, square.t()])).tanh() @ square


def in_place(x_j, x_i, e, w, square):
    first = x_j[:, :2]
    x_j += x_i
    x_j[:, 1:] *= e[:, :1]
    x_j[x_j < 0] = 0
    return torch.cat([first, x_j.mul_(2)], 1)


def stopped(x_j, x_i, e, w, square):
    with torch.no_grad():
        weight = (x_j * x_i * w[0]).sigmoid()
    return weight * x_j + (x_i * x_j).detach() * x_i


def rotated(x_j, x_i, e, w, square):
    product = torch.fft.irfft(torch.fft.rfft(x_j).conj() * torch.fft.rfft(x_i), x_j.shape[1])
    return product / 8, product


def past_autograd(x_j, x_i, e, w, square):
    with torch.no_grad():
        first, twice = e[:, :1], 2 * x_i
    part, product = twice[:, :1], (x_j * x_i).square_()
    twice += x_j
    (clamped := product + 1).data.clamp_(max=2)
    return clamped * first + part * F.cosine_similarity(x_j, x_i)[:, None]


def look_up(x_j, x_i, e, w, square):
    kinds = (e[:, 0] > 0).long() + (e[:, 1] > 0)
    return (x_j + F.embedding(kinds, w, padding_idx=1) * w[kinds - 1]).tanh()


def attention(x_j, x_i, e, w, square):
    return (heads(x_j + e @ w) * heads(x_i)).mean(-1) / 4, heads(x_j)


CASES = {
    "gine": Case(lambda x_j, x_i, e, w, _: (x_j + F.linear(e, w.t(), w[0])).relu()),
    "gen": Case(gen, "softmax"),
    "attention": Case(attention, "softmax"),
    "gated": Case(gated, ("sum", "mean")),
    "pna": Case(lambda x_j, x_i, e, w, _: x_j * x_i + e @ w, ("mean", "max", "min")),
    "mlp": Case(mlp, "mean"),
    "weighted copy": Case(lambda x_j, x_i, e, _, square: e[:, :1] * (x_j @ square), "max"),
    "distance": Case(lambda x_j, x_i, *_: (x_j - x_i).norm(dim=1, keepdim=True) * x_j),
    "look up": Case(look_up),
    "stopped": Case(stopped),
    "complex": Case(rotated, "softmax", False),
    "past autograd": Case(past_autograd, "sum", False),
    "edge conv": Case(edge_conv, "max", False),
    "in place": Case(in_place, "sum", False),
    "layer norm": Case(lambda x_j, x_i, *_: F.layer_norm(x_j * x_i, x_j.shape[1:]), "min", False),
    "einsum": Case(
        lambda x_j, x_i, *_: torch.einsum("ehc,ehd->ecd", heads(x_j), heads(x_i)), "mean", False
    ),
    "stacked": Case(
        lambda x_j, x_i, e, w, square: (torch.stack([x_j, x_i]) @ square).amax(0), "sum", False
    ),
}


def graph_with_hubs(hub=600):
    """Rectangular, with a hub at each end. The last source and the last target have no edges."""
    sources, targets = torch.randint(S - 1, (150,)), torch.arange(150) % (T - 1)
    into = torch.stack([torch.randint(S - 1, (hub,)), torch.full((hub,), 3)])
    out_of = torch.stack([torch.full((hub,), 5), torch.randint(T - 1, (hub,))])
    edges = torch.cat([torch.stack([sources, targets]), into, out_of], 1)
    return edges[:, torch.randperm(edges.shape[1])]


def problem(case, edges, width, dtype, device="cpu"):
    """The arguments of `check_against_reference`."""
    shapes = (S, width), (T, width), (edges.shape[1], FEATURES), (FEATURES, width), (width, width)
    inputs = [torch.randn(shape) for shape in shapes]
    inputs[-1] /= width**0.5

    def call(api, source, target, edge, *closed):
        outs = api.aggregate(
            edges.to(source.device),
            lambda *rows: case.message(*rows, *closed),
            case.reduce,
            source=source,
            target=target,
            edge=edge,
        )
        return torch.cat(outs, 1) if isinstance(outs, tuple) else outs.flatten(1)

    return call, *(x.to(device, dtype) for x in inputs)


@contextmanager
def chunks_taken():
    with patch.object(plain, "forward", wraps=plain.forward) as forward:
        yield forward


def check(case, backend, device, width=6, dtype=torch.float64, hub=600):
    with chunks_taken() as chunks:
        check_against_reference(*problem(case, graph_with_hubs(hub), width, dtype, device))
    if backend != "torch":
        assert chunks.called != case.is_fused
