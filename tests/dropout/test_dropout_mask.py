"""The mask: the same everywhere, drawn again where it must be, and statistically sound."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import graphfuse as gf
from graphfuse._ops.dropout import spec as mask
from graphfuse._ops.dropout.spec import Epilogue, dropout_kernels
from support import DTYPES, assert_close, features, seeded

SEED = torch.tensor(2**62 + 0x9E3779B97F4A7C1)
LINES = {
    "dropout": lambda x: gf.dropout(x, 0.4, activation="gelu"),
    "resnorm": lambda x: gf.resnorm(x, activation="gelu", dropout=0.4),
}
each_line = pytest.mark.parametrize("line", LINES.values(), ids=LINES)


def kept_by_integers(seed, index, p):
    """The definition again, in Python's own integers."""
    word = 2**32
    bits = (index * 0x61C88647 + seed) % word
    bits ^= bits >> 16 ^ (index // word * 0x61C88647 + seed // word) % word
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        bits = bits * multiplier % word
        bits ^= bits >> 15
    return (bits * 0x31848BAB + word // 2) % word >= int(p * word)


@pytest.mark.parametrize("first", [0, 2**31 - 101, 2**32 - 101, 2**40 - 3])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_back_end_draws_the_defined_mask_at_any_index(backend, device, dtype, first):
    x = torch.ones(300, dtype=dtype, device=device)
    epilogue, out = Epilogue(None, 0.3, SEED.to(device)), torch.empty_like(x)
    dropout_kernels[backend].dropout(epilogue, x, None, out, first)
    assert (out != 0).tolist() == [kept_by_integers(int(SEED), first + i, 0.3) for i in range(300)]


@each_line
def test_strides_and_threads_do_not_change_it(line):
    x, threads = features(3000, 47), torch.get_num_threads()
    expected = seeded(line)(x)
    assert torch.equal(seeded(line)(x.T.contiguous().T), expected)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert torch.equal(seeded(line)(x), expected)
    finally:
        torch.set_num_threads(threads)


@each_line
def test_each_call_draws_afresh(line):
    x = features(30, 8)
    assert not torch.equal(line(x) == 0, line(x) == 0)


@each_line
def test_a_recorded_program_draws_afresh_on_each_run(line):
    x = features(30, 8)
    recorded = make_fx(line)(x)
    assert not any("local_scalar" in str(node.target) for node in recorded.graph.nodes)
    assert not torch.equal(recorded(x) == 0, recorded(x) == 0)
    assert torch.equal(seeded(recorded)(x), seeded(line)(x))


@each_line
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_a_retained_graph_draw_it_again(line, reentrant):
    x, grad = features(30, 8).requires_grad_(), torch.randn(30, 8)
    out = seeded(line)(x)
    (expected,) = torch.autograd.grad(out, x, grad, retain_graph=True)
    assert torch.equal(torch.autograd.grad(out, x, grad)[0], expected)
    out = seeded(checkpoint)(line, x, use_reentrant=reentrant)
    torch.rand(5)
    out.backward(grad)
    assert torch.equal(x.grad, expected)


@pytest.mark.slow
def test_compiled_code_draws_afresh_and_backward_agrees():
    def lines(x):
        return torch.stack([gf.dropout(x, 0.5), gf.dropout(x, 0.5), gf.resnorm(x, dropout=0.5)])

    x, compiled = features(30, 8).requires_grad_(), torch.compile(lines, fullgraph=True)
    out, grad = compiled(x), torch.randn(3, 30, 8)
    kept = out != 0
    assert not torch.equal(kept[0], kept[1])
    assert not torch.equal(kept, compiled(x) != 0)
    expected = torch.stack([x, x, gf.reference.resnorm(x)]) * kept * 2
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(y, x, grad)[0] for y in (out, expected)))


# Statistics. Each figure is in standard deviations; chance passes 6.5 once in 10^10 tries.
ROWS, COLUMNS, LIMIT = 8192, 256, 6.5


def failures(draw, p):
    """The names of the tests that `draw()`, a [ROWS, COLUMNS] mask of what is kept, fails."""
    first, second = ((draw().float() - (1 - p)) / (p * (1 - p)) ** 0.5 for _ in range(2))
    count = first.numel()
    spectra = [torch.fft.rfft(one.flatten()) for one in (first, second)]
    rows, columns = first.sum(1) / COLUMNS**0.5, first.sum(0) / ROWS**0.5
    scores = {
        "overall": first.sum() / count**0.5,
        "by row": rows,
        "by column": columns,
        "spread of the rows": (rows.var() - 1) * (ROWS / 2) ** 0.5,
        "spread of the columns": (columns.var() - 1) * (COLUMNS / 2) ** 0.5,
        # At every distance, which includes the neighbours in a row and in a column.
        "within a call": torch.fft.irfft(spectra[0].abs().square())[1 : count // 2] / count**0.5,
        "between calls": torch.fft.irfft(spectra[0] * spectra[1].conj()) / count**0.5,
    }
    return {name for name, score in scores.items() if score.abs().max() > LIMIT}


@pytest.mark.parametrize("p", [0.1, 0.5, 0.8])
def test_the_mask_passes_for_independent_draws(cpp, p):
    ones = torch.ones(ROWS, COLUMNS)
    assert failures(lambda: gf.dropout(ones, p) != 0, p) == set()


def test_indices_a_word_apart_are_independent():
    index = torch.arange(ROWS * COLUMNS).view(ROWS, COLUMNS)
    firsts = iter([0, 2**32])
    assert failures(lambda: mask.hashed(SEED, index + next(firsts)) >= 0, 0.5) == set()


def test_weak_hashes_fail(monkeypatch):
    index = torch.arange(ROWS * COLUMNS).view(ROWS, COLUMNS)

    def drawn_by(hashed, p=0.5):
        return lambda: hashed(torch.randint(2**62, ())) >= mask.threshold(p)

    def one_product(seed):
        return ((index + seed % 2**20) * 0x61C88647) % 2**32 - 2**31

    assert {"within a call", "spread of the rows"} <= failures(drawn_by(one_product), 0.5)
    shifted_by_the_seed = drawn_by(lambda seed: mask.hashed(SEED, index + seed % 1000))
    assert failures(shifted_by_the_seed, 0.5) == {"between calls"}
    assert "by column" in failures(drawn_by(lambda seed: mask.hashed(seed, index % COLUMNS)), 0.5)
    assert "by row" in failures(drawn_by(lambda seed: mask.hashed(seed, index // COLUMNS)), 0.5)
    assert "overall" in failures(drawn_by(lambda seed: mask.hashed(seed, index), 0.505), 0.5)
    monkeypatch.setattr(mask, "_MULTIPLIERS", mask._MULTIPLIERS[:1])
    assert "within a call" in failures(drawn_by(lambda seed: mask.hashed(seed, index)), 0.5)


RING = torch.stack([torch.arange(512), torch.arange(512).roll(1)])
# Each is linear in x, and keeps or drops each row's share of the sum.
DRAWS = {
    "dropout": gf.dropout,
    "attention": lambda x: gf.gat(x[..., None], *[x.detach() * 0] * 2, RING, dropout=0.5),
    "edges": lambda x: gf.FusedGCNPlus(2, dropout=0.5)(x, RING),
}


@pytest.mark.parametrize("call", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_backward_has_forwards_mask_under_a_memory_budget(call, budget):
    torch.compiler.reset()
    x = torch.rand(512, 4, dtype=torch.float64, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        total = torch.compile(lambda x: call(x), backend="aot_eager_decomp_partition")(x).sum()
        total.backward()
    torch.testing.assert_close((x.grad * x).sum(), total)
