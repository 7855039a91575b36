"""The sizes and the call of a small training step, which runs both ResNorm and propagation."""

import torch

import graphfuse as gf

N, E, D = 20, 70, 6


def smooth(lib, x, graph):
    return lib.gcn_plus_resnorm(x, graph, K=2, repulsion=0.1, every_step=True)


def with_gradient(x, graph):
    x = x.detach().requires_grad_()
    out = smooth(gf, x, graph)
    return torch.stack([out.detach(), *torch.autograd.grad(out, x, x.detach().cos())])
