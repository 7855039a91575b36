"""Autocast leaves the ops alone."""

from itertools import permutations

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
            graph = gf.Graph(edges, num_nodes=N).with_weights(weight.float())
            out = CALLS["every step"](gf, CALLS["step"](gf, gf.resnorm(x), graph), graph)
            results.append([out, *torch.autograd.grad(out, [x, weight], out.detach().cos())])
        assert out.dtype == dtype
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("dtypes", list(permutations([torch.float16, torch.bfloat16])), ids=str)
def test_running_statistics_in_the_other_16_bit_dtype(dtypes):
    x, edges, results = features(N, D, dtype=dtypes[0]), random_edges(N, E), []
    for enabled in (True, False):
        layer = gf.FusedGCNPlus(1, norm=gf.FusedResNorm(track_running_stats=True)).to(dtypes[0])
        with torch.autocast("cpu", dtypes[1], enabled):
            results.append([layer(x, edges), layer.eval()(x, edges), layer.norm(x)])
    assert all(map(torch.equal, *results))
