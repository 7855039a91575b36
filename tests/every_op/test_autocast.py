"""Autocast leaves the ops alone."""

import pytest
import torch
from op_cases import CALLS, D, E, N, weights

import graphfuse as gf
from support import features, random_edges


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(dtype, device):
    x = features(N, D, dtype=dtype, device=device).requires_grad_()
    edges, weight = random_edges(N, E, device=device), weights(device)
    results = []
    for enabled in (True, False):
        with torch.autocast(device.type, torch.bfloat16, enabled):
            graph = gf.Graph(edges, weight.float(), num_nodes=N)
            out = CALLS["every step"](gf, CALLS["step"](gf, gf.resnorm(x), graph), graph)
            results.append([out, *torch.autograd.grad(out, [x, weight], out.detach().cos())])
        assert out.dtype == dtype
    assert all(map(torch.equal, *results))
