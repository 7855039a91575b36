"""FusedResNorm and its running statistics."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import graphfuse as gf
from support import assert_close, check_against_reference, features

N, E, D = 20, 70, 6
NORM = {"e": 0.3, "gamma": 0.6, "eps": 1e-3}


def sample(num_nodes=N, device="cpu"):
    return features(num_nodes, D, dtype=torch.float64, device=device)


def nstd_summary(x):
    nstd = gf.reference.node_stats(x)[1]
    return torch.stack([nstd.mean(), nstd.max()])


def running(norm):
    return torch.stack([norm.running_avg_nstd, norm.running_max_nstd])


@pytest.mark.parametrize("shift", [True, False])
def test_resnorm_module_is_the_function(shift):
    x, batch = sample(), torch.arange(N) % 3
    norm = gf.FusedResNorm(D, shift=shift, **NORM)
    assert_close(norm(x, batch, 4), gf.reference.resnorm(x, batch, shift=shift, **NORM))
    assert not norm.state_dict()


def test_running_stats_follow_the_batches_and_serve_evaluation(device):
    norm = gf.FusedResNorm(track_running_stats=True, momentum=0.25).to(device, torch.float64)
    first, second = sample(device=device), 3 * sample(N + 3, device)
    for x in (first, first[:0], second):
        assert torch.equal(norm(x), gf.resnorm(x))
    expected = 0.75 * nstd_summary(first) + 0.25 * nstd_summary(second)
    assert_close(running(norm), expected)
    assert norm.num_batches_tracked == 2

    def formula(x):
        mean, nstd = (value[:, None] for value in gf.reference.node_stats(x))
        return (x - (1 - nstd / expected[1]) * mean) * expected[0] ** 0.5 / nstd**0.6

    norm.eval()
    check_against_reference(lambda lib, x: norm(x) if lib is gf else formula(x), second)
    assert_close(norm(second[5:9]), norm(second)[5:9])
    assert_close(running(norm), expected)
    norm.reset_parameters()
    assert norm.num_batches_tracked == 0
    assert running(norm).tolist() == [1, 1]


def test_running_stats_hold_no_autograd_history():
    norm = gf.FusedResNorm(track_running_stats=True)
    x = sample().requires_grad_()
    (norm(x) + norm(2 * x)).sum().backward()
    assert not running(norm).requires_grad


def test_an_overflowed_batch_leaves_the_running_stats_alone():
    """Loss scaling skips such a step, and training goes on."""
    norm, x = gf.FusedResNorm(track_running_stats=True).double(), sample()
    norm(x)
    assert norm(x.index_fill(0, torch.tensor([3]), torch.inf)).isnan().any()
    assert_close(running(norm), nstd_summary(x))


def test_refusals():
    tracking = gf.FusedResNorm(track_running_stats=True)
    x, batch = sample(), torch.zeros(N, dtype=torch.int64)
    for error, message, attempt in [
        (ValueError, "in_channels is 4", lambda: gf.FusedResNorm(4)(x)),
        (ValueError, "momentum", lambda: gf.FusedResNorm(momentum=2)),
        (ValueError, "batch asks", lambda: tracking(x, batch)),
    ]:
        with pytest.raises(error, match=message):
            attempt()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_counts_each_batch_once(reentrant):
    plain, wrapped = (gf.FusedResNorm(track_running_stats=True) for _ in range(2))
    for scale in (1, 10):
        x = (scale * torch.randn(50, 16)).requires_grad_()
        plain(x)
        checkpoint(lambda x: wrapped(x).square(), x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(wrapped.state_dict(), plain.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_norm_in_a_checkpoint_counts_each_batch_once(reentrant):
    torch.compiler.reset()
    ours, plain = (gf.FusedResNorm(track_running_stats=True).double() for _ in range(2))
    compiled = torch.compile(ours, backend="aot_eager")
    for scale in (1, 10):
        plain(x := (scale * sample()).requires_grad_())
        checkpoint(lambda x: compiled(x).square().sum(), x, use_reentrant=reentrant).backward()
    assert ours.num_batches_tracked == 2
    assert_close(running(ours), running(plain))


def test_a_norm_with_running_statistics_is_traced_in_training():
    norm, x = gf.FusedResNorm(track_running_stats=True).double(), sample()
    assert_close(torch.jit.trace(norm, sample(), check_trace=False)(x), gf.resnorm(x))
