"""The emulator's arithmetic against torch's, on more kinds of instruction than the kernels use."""

import emulator
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

SIZE = 256
_SIZE = tl.constexpr(SIZE)


@pytest.fixture(params=["sm_80", "sm_90"])
def results(request):
    """results(kernel, a, b, rows, dtype): the [rows, SIZE] table that one program fills."""

    def launch(kernel, a, b, rows, dtype=None, num_warps=1, **arguments):
        out = torch.empty(rows, SIZE, dtype=dtype or a.dtype)
        with emulator.gpu(request.param) as gpu:
            options = {"num_warps": num_warps, "enable_fp_fusion": False}
            gpu.launch(kernel, (1,), a.device, a=a, b=b, out=out, **arguments, **options)
        return out

    return launch


def assert_rows(actual, expected, tolerance=0):
    expected = torch.stack([row.to(actual.dtype).expand(SIZE) for row in expected])
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0, equal_nan=True)


@triton.jit
def _load(a, b):
    index = tl.arange(0, _SIZE)
    first = tl.load(a + index, eviction_policy="evict_first")
    return first, tl.load(b + index, cache_modifier=".cg")


@triton.jit
def _store(out, rows):
    for row in tl.static_range(len(rows)):
        tl.store(out + row * _SIZE + tl.arange(0, _SIZE), rows[row], eviction_policy="evict_last")


@triton.jit
def integers(a, b, out, wide):
    x, y = _load(a, b)
    shift = y & 15
    _store(out, (
        x + y, x - y, x * y, x // y, x % y, x // 7, tl.minimum(x, y), tl.abs(x), x << shift,
        x >> shift, (x >> 3) & 31, x ^ ~y, x < y, x.to(tl.int8), x.to(tl.uint8), x + wide,
    ))  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_integers(results, dtype):
    limits, wide = torch.iinfo(dtype), -(2**40) - 3
    x = torch.randint(limits.min, limits.max, (SIZE,), dtype=dtype)
    y = torch.randint(-500, 500, (SIZE,), dtype=dtype) * 4 + 1
    shift = y & 15
    expected = [
        *(x + y, x - y, x * y, x.div(y, rounding_mode="trunc"), x.fmod(y)),
        *(x.div(7, rounding_mode="trunc"), x.minimum(y), x.abs(), x << shift, x >> shift),
        *((x >> 3) & 31, x ^ ~y, x < y, x.char(), x.byte(), x.long() + wide),
    ]
    assert_rows(results(integers, x, y, len(expected), torch.int64, wide=wide), expected)


@triton.jit
def floats(a, b, out):
    x, y = _load(a, b)
    wide = x.to(tl.float32)
    _store(out, (
        x + y, x - y, x * y, tl.abs(x), tl.maximum(x, y), tl.minimum(x, y, tl.PropagateNan.ALL),
        x < y, x != y, x >= y, tl.floor(wide), tl.ceil(wide), wide.to(tl.float16),
        wide.to(tl.bfloat16), tl.where(tl.abs(wide) < 1e9, wide, 0).to(tl.int32),
    ))  # fmt: skip


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_floats_to_the_last_bit(results, dtype):
    x, y = (30 * torch.randn(2, SIZE, dtype=torch.float64)).to(dtype)
    special = torch.tensor([0.0, 1.0, -torch.inf, torch.inf, torch.nan, 1e-7])
    x[:36], y[:36] = torch.cartesian_prod(special, special).T
    wide = x.float()
    expected = [
        *(x + y, x - y, x * y, x.abs(), x.fmax(y), x.minimum(y), x < y, x != y, x >= y),
        *(wide.floor(), wide.ceil(), wide.half(), wide.bfloat16()),
        wide.where(wide.abs() < 1e9, 0).int(),
    ]
    assert_rows(results(floats, x, y, len(expected), torch.float64), expected)


@triton.jit
def functions(a, b, out):
    x, y = _load(a, b)
    _store(out, (
        tl.exp(x), libdevice.exp(x), tl.exp2(x), tl.log(y), tl.log2(y), libdevice.log1p(y),
        tl.sqrt(y), tl.rsqrt(y), x / y,
    ))  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_within_a_few_roundings(results, dtype):
    """libdevice builds these from directed rounding, saturation and the halves of a float64."""
    a = torch.linspace(-3, 3, SIZE, dtype=dtype)
    b = torch.logspace(-30, 30, SIZE, dtype=dtype)
    x, y = a.double(), b.double()
    expected = [
        x.exp(),
        x.exp(),
        x.exp2(),
        y.log(),
        y.log2(),
        y.log1p(),
        y.sqrt(),
        y.rsqrt(),
        x / y,
    ]
    assert_rows(results(functions, a, b, len(expected)), expected, 4 * torch.finfo(dtype).eps)


@triton.jit
def exchanges(a, b, out):
    x, y = _load(a, b)
    square = tl.reshape(x, (16, 16))
    _store(out, (
        tl.sum(x), tl.min(x), tl.max(y), tl.argmax(x, 0), tl.cumsum(x, 0),
        tl.reshape(tl.trans(square), (_SIZE,)),
        tl.reshape(square - tl.max(square, 0)[None, :], (_SIZE,)),
    ))  # fmt: skip


@pytest.mark.parametrize("num_warps", [1, 4])
@pytest.mark.parametrize("dtype", [torch.int32, torch.float64], ids=str)
def test_reductions_scans_and_transposes(results, dtype, num_warps):
    x, y = (torch.randperm(2 * SIZE) - 300).view(2, SIZE).to(dtype)
    square = x.view(16, 16)
    expected = [x.sum(), x.min(), y.max(), x.argmax(), x.cumsum(0)]
    expected += [square.T.flatten(), (square - square.amax(0)).flatten()]
    assert_rows(results(exchanges, x, y, len(expected), num_warps=num_warps), expected)
