"""One way to call all three kinds of attention, on a rectangular graph."""

import pytest
import torch

from support import check_against_reference, random_edges, seeded

S, T, E = 23, 14, 90
KINDS = ["gat", "gatv2", "dot_attention"]
each_kind = pytest.mark.parametrize("kind", KINDS)


def block(num_sources=S, num_targets=T, num_edges=E, device="cpu"):
    """Unsorted, with duplicates. The last source and the last target have no edge."""
    sources = random_edges(num_sources, num_edges)[0]
    return torch.stack([sources, random_edges(num_targets, num_edges, seed=1)[1]]).to(device)


def tensors(kind, edges, heads=3, width=5, term=None, size=(S, T), dtype=torch.float32):
    """The three positional arguments, then any edge term: "raw", or a count of edge features."""
    source, target, each = (size[0], heads, width), (size[1], heads, width), (heads, width)
    shapes = {
        "gat": [source, source[:2], target[:2]],
        "gatv2": [source, target, each],
        "dot_attention": [target, source, source],
    }[kind]
    each = each[:1] if kind == "gat" else each
    if term is not None:
        count = edges.shape[1]
        shapes += [(count, *each)] if term == "raw" else [(count, term), (term, *each)]
    found = [torch.randn(shape) for shape in shapes]
    if kind == "gatv2":
        found[2] /= width**0.5
    if len(found) == 5:
        found[4] /= term**0.5
    return [x.to(edges.device, dtype) for x in found]


def caller(kind, graph, **options):
    """call(api, *tensors), with the same masks each time. Any weights follow as further rows."""

    @seeded
    def call(api, a, b, c, attr=None, proj=None):
        out = getattr(api, kind)(a, b, c, graph, edge_attr=attr, edge_proj=proj, **options)
        if not options.get("return_weights"):
            return out
        return torch.cat([out[0], out[1][..., None].expand(-1, -1, out[0].shape[2])])

    return call


def check(kind, graph, inputs, grad=None, **options):
    check_against_reference(caller(kind, graph, **options), *inputs, grad=grad)


def run(api, kind, graph, inputs, grad=None, **options):
    """The result, and every gradient."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = caller(kind, graph, **options)(api, *inputs)
    grad = seeded(torch.randn)(out.shape) if grad is None else grad
    return out, *torch.autograd.grad(out, inputs, grad.to(out), materialize_grads=True)
