"""Rectangular graphs and features with ties."""

import pytest
import torch

from support import random_edges

S, T, E = 23, 14, 90
REDUCTIONS = ["sum", "mean", "max", "min"]
each_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)


def block(num_sources=S, num_targets=T, num_edges=E, device="cpu"):
    """Unsorted, with duplicates. The last source and the last target have no edge."""
    sources = random_edges(num_sources, num_edges)[0]
    return torch.stack([sources, random_edges(num_targets, num_edges, seed=1)[1]]).to(device)


def with_hubs(edges, num_sources, num_targets, degree):
    """Target 1 hears `degree` more edges, and source 2 speaks as many."""
    steps = torch.arange(degree, device=edges.device)
    into = torch.stack([steps % num_sources, torch.ones_like(steps)])
    out_of = torch.stack([torch.full_like(steps, 2), steps % num_targets])
    return torch.cat([edges, into, out_of], 1)


def coarse(*shape, dtype=torch.float32, device="cpu"):
    """Multiples of 1/4. Products are exact, so the ties are many and the same in every dtype."""
    return (torch.randint(-6, 7, shape) / 4).to(device, dtype)


def run(api, graph, x, reduce, grad, weight=None, **options):
    """The result, and the gradients in x and any weights."""
    inputs = [tensor.detach().requires_grad_() for tensor in (x, weight) if tensor is not None]
    weight = None if weight is None else inputs[1]
    out = api.spmm(graph, inputs[0], reduce, edge_weight=weight, **options)
    return out, *torch.autograd.grad(out, inputs, grad.to(out.dtype))
