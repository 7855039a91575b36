"""Cost follows the data, not the size of an id or the count of small graphs."""

import pytest
import torch
from op_cases import D, E, N, assert_same_with_gradients, weights

import graphfuse as gf
from graphfuse._ops.propagate import api, op
from support import assert_close, features, random_edges

RANKS = torch.tensor([2, 0, 1] * (N // 3))


def both(lib, x, edges, batch, size):
    out = lib.gcn_plus(x, edges, K=2, repulsion=0.5, batch=batch, batch_size=size)
    return lib.resnorm(out, batch, size)


@pytest.mark.parametrize("lib", [gf, gf.reference], ids=["fused", "reference"])
@pytest.mark.parametrize(
    ("dtype", "step", "size"), [(torch.int64, 10**15, None), (torch.int32, 10**9, 10**15)], ids=str
)
def test_batch_ids_too_large_for_any_table(device, lib, dtype, step, size):
    x, edges = features(N, D, device=device).requires_grad_(), random_edges(N, E, device=device)
    found = both(lib, x, edges, (RANKS * step).to(device, dtype), size)
    assert_same_with_gradients(found, both(lib, x, edges, RANKS.to(device), 3), [x])


def test_compiled_code_takes_large_ids_without_batch_size():
    x, compiled = features(N, D), torch.compile(gf.resnorm, backend="eager")
    assert_close(compiled(x, RANKS * 10**15), gf.resnorm(x, RANKS))
    with pytest.raises(ValueError, match="outside"):
        compiled(x, RANKS - 1)


def test_large_ids_are_still_checked():
    for batch in (RANKS * 10**7, RANKS - 1):
        with pytest.raises(ValueError, match="batch_size = 20000000"):
            gf.resnorm(features(N, D), batch, 2 * 10**7)


@pytest.mark.parametrize("worth_a_call", [1, 10**6], ids=["large", "small"])
def test_every_step_on_many_graphs_equals_each_alone(device, monkeypatch, worth_a_call):
    monkeypatch.setattr(api, "_WORTH_A_CALL", worth_a_call)
    layer = gf.FusedGCNPlus(2, repulsion=0.3, norm=gf.FusedResNorm(), every_step=True, dropout=0.3)
    x = features(2, 1, N, D, dtype=torch.float64, device=device).requires_grad_()
    edges, weight, batch = random_edges(N, E, device=device), weights(device), RANKS.to(device)

    def run(x):
        torch.manual_seed(0)
        return layer(x, edges, weight, batch)

    alone = torch.stack([run(one) for one in x[:, 0]]).view_as(x)
    assert_same_with_gradients(run(x), alone, [x, weight])


def test_every_step_on_small_graphs_takes_one_call_for_each_step(monkeypatch):
    iterate, made = op.iterate, []
    monkeypatch.setattr(op, "iterate", lambda *inputs: made.append(1) or iterate(*inputs))
    gf.gcn_plus_resnorm(features(50, N, D), random_edges(N, E), K=2, every_step=True)
    assert len(made) == 2
