"""Each fault that the emulator looks for, planted beside a control that passes."""

import re

import emulator
import pytest
import torch
import triton
import triton.language as tl
from emulator import faults

THREADS = 128
OPTIONS = {"num_warps": THREADS // 32, "enable_fp_fusion": False}


@pytest.fixture(autouse=True)
def gpu():
    with emulator.gpu("sm_90") as gpu:
        yield gpu


def run(kernel, grid=(1,), *, edit=None, reverse=False, **arguments):
    compiled = kernel.warmup(grid=grid, **arguments, **OPTIONS)
    ptx = compiled.asm["ptx"]
    if edit:
        ptx, original = edit(ptx), ptx
        assert ptx != original
    emulator.run(compiled, grid, arguments, ptx=ptx, reverse=reverse)


def replacing(pattern, replacement):
    return lambda ptx: re.sub(pattern, replacement, ptx, count=1)


@triton.jit
def copy(x, out, load_shift, store_shift, SIZE: tl.constexpr):
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + index + store_shift, tl.load(x + index + load_shift))


@triton.jit
def total(x, out, SIZE: tl.constexpr):
    tl.store(out, tl.sum(tl.load(x + tl.arange(0, SIZE))))


@triton.jit
def transpose(x, out):
    row, column = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    tl.store(out + 32 * column + row, tl.load(x + 32 * row + column))


def run_total(**options):
    out = torch.zeros(1)
    run(total, x=torch.arange(512.0), out=out, SIZE=512, **options)
    return out.item()


def run_body(body, **options):
    """Runs `body` with the thread's number in %t and a word of shared memory of its own at %own.

    Returns what each thread left in %v.
    """
    text = f"""
        .reg .b32 %t, %v, %u, %own;
        .reg .b64 %out;
        .reg .pred %p;
        mov.u32 %t, %tid.x;
        mad.lo.u32 %own, %t, 4, global_smem;
        {body}
        ld.param.u64 %out, [transpose_param_1];
        mad.wide.u32 %out, %t, 4, %out;
        st.global.b32 [%out], %v;
    """
    x, out = torch.zeros(2, 1024, dtype=torch.int32)
    run(transpose, x=x, out=out, edit=replacing(r"(?s)\{.*", f"{{{text}}}"), **options)
    return out[:THREADS].tolist()


either_order = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])


# Global memory


@pytest.mark.parametrize(
    ("load_shift", "store_shift", "name", "program", "thread"),
    [(2, 0, "x", 1, 126), (-2, 0, "x", 0, 0), (0, 2, "out", 1, 126), (0, -2, "out", 0, 0)],
)
def test_access_outside_a_view(load_shift, store_shift, name, program, thread):
    """The views are neighbours in one tensor, so each planted access is to memory that exists."""
    table = torch.randn(4, 2 * THREADS)
    arguments = {"x": table[1], "out": table[2], "SIZE": THREADS}
    run(copy, (2,), load_shift=0, store_shift=0, **arguments)
    assert torch.equal(table[2], table[1])
    where = rf"copy, PTX line \d+, program \({program}, 0, 0\), thread {thread}: .* of `{name}`"
    opcode = "ld" if name == "x" else "st"
    with pytest.raises(faults.GlobalOutOfBounds, match=rf"{where}.*\n.*{opcode}\.global"):
        run(copy, (2,), load_shift=load_shift, store_shift=store_shift, **arguments)


def test_kernel_for_aligned_tensors_on_one_that_is_not():
    x = torch.randn(513)
    arguments = {"out": torch.zeros(512), "load_shift": 0, "store_shift": 0, "SIZE": 512}
    compiled = copy.warmup(grid=(1,), x=x, **arguments, **OPTIONS)
    emulator.run(compiled, (1,), {"x": x, **arguments})
    with pytest.raises(faults.Misaligned, match="16 bytes at offset 0 of `x`"):
        emulator.run(compiled, (1,), {"x": x[1:], **arguments})


# Shared memory


@pytest.mark.parametrize(
    "access", ["st.shared.b32 [%own+{}], %t;", "ld.shared.b32 %u, [%own+{}];"], ids=["st", "ld"]
)
@pytest.mark.parametrize(
    ("offset", "fault"),
    [(-4, faults.SharedOutOfBounds), (1 << 16, faults.SharedOutOfBounds), (2, faults.Misaligned)],
)
def test_bad_shared_address(access, offset, fault):
    run_body("mov.b32 %v, 0;" + access.format(4))
    with pytest.raises(fault):
        run_body("mov.b32 %v, 0;" + access.format(offset))


def test_shared_memory_ends_where_the_launch_says():
    x = torch.zeros(1024, dtype=torch.int32)
    size = transpose.warmup(grid=(1,), x=x, out=x, **OPTIONS).metadata.shared
    body = "mov.b32 %v, 0; st.shared.b8 [global_smem+{}], %v;"
    run_body(body.format(size - 1))
    with pytest.raises(faults.SharedOutOfBounds):
        run_body(body.format(size))


@either_order
def test_barrier_deleted_from_a_reduction(reverse):
    assert run_total(reverse=reverse) == 511 * 256
    with pytest.raises(faults.MissingBarrier):
        run_total(reverse=reverse, edit=replacing(r"bar\.sync\s+0;", ""))


# Thread 0 does the first access and another thread the second. Run forward, they come in the right
# order even with no barrier, so the result would not show that one is missing.
HAZARDS = {
    "a read after a write": ("st.shared.b32 [global_smem], 5;", "ld.shared.b32 %u, [global_smem];"),
    "a write after a read": ("ld.shared.b32 %u, [global_smem];", "st.shared.b32 [global_smem], 5;"),
    "a write after a write": ("st.shared.b32 [global_smem], 5;", "st.shared.b8 [global_smem], 6;"),
}


@pytest.mark.parametrize("hazard", HAZARDS)
@pytest.mark.parametrize(
    ("thread", "enough", "too_little"),
    [
        (96, "bar.sync 0;", ""),
        (96, "bar.sync 0;", "bar.warp.sync -1;"),
        (1, "bar.warp.sync -1;", ""),
    ],
    ids=["other warp", "other warp, warp barrier", "same warp"],
)
def test_hazard_that_the_order_hides(hazard, thread, enough, too_little):
    first, second = HAZARDS[hazard]
    body = f"""mov.b32 %v, 0; setp.eq.u32 %p, %t, 0; @%p {first}
        {{}} setp.eq.u32 %p, %t, {thread}; @%p {second}"""
    run_body(body.format(enough))
    with pytest.raises(faults.MissingBarrier, match=f"thread {thread}: {hazard} .* by thread 0"):
        run_body(body.format(too_little))


def test_a_threads_own_read_does_not_hide_the_others():
    body = """ld.shared.b32 %u, [global_smem]; {} mov.b32 %v, 0;
        setp.eq.u32 %p, %t, 127; @%p st.shared.b32 [global_smem], 5;"""
    run_body(body.format("bar.sync 0;"))
    with pytest.raises(faults.MissingBarrier, match="and others"):
        run_body(body.format("bar.warp.sync -1;"))


def test_threads_may_store_the_same_value():
    body = "st.shared.b32 [global_smem], {}; bar.sync 0; ld.shared.b32 %v, [global_smem];"
    assert run_body(body.format(5)) == [5] * THREADS
    with pytest.raises(faults.MissingBarrier):
        run_body(body.format("%t"))


# Control flow


@either_order
@pytest.mark.parametrize("skipping", [8, 32], ids=["lanes", "warp"])
@pytest.mark.parametrize(
    "body",
    [
        "@%p bra END; bar.sync 0; END:",
        "@!%p bar.sync 0;",
        "@%p ret; bar.sync 0;",
        "@%p bra OTHER; bar.sync 0; bra END; OTHER: bar.sync 0; END:",
    ],
    ids=["branch", "guard", "return", "two barriers"],
)
def test_divergent_barrier(body, skipping, reverse):
    start = "mov.b32 %v, 0; setp.lt.u32 %p, %t, {};"
    run_body(start.format(0) + body, reverse=reverse)
    with pytest.raises(faults.Divergence):
        run_body(start.format(skipping) + body, reverse=reverse)


def test_shuffle_that_some_lanes_skip():
    body = "mov.b32 %v, 0; setp.ge.u32 %p, %t, {}; @%p shfl.sync.bfly.b32 %v, %t, 1, 31, -1;"
    assert run_body(body.format(32)) == [0] * 32 + [t ^ 1 for t in range(32, THREADS)]
    with pytest.raises(faults.Divergence, match="lane 0"):
        run_body(body.format(8))


def test_lanes_that_part_meet_again_before_a_shuffle():
    """LLVM may put one side of a branch after the place where the sides join."""
    body = """and.b32 %u, %t, 1; setp.ne.u32 %p, %u, 0; @%p bra ODD; mov.b32 %v, %t;
        JOIN: shfl.sync.bfly.b32 %v, %v, 1, 31, -1; bra END;
        ODD: neg.s32 %v, %t; bra JOIN; END:"""
    assert run_body(body) == [t - 1 if t % 2 else -t - 1 for t in range(THREADS)]


def test_endless_loop():
    body = "mov.b32 %v, 0; AGAIN: add.u32 %v, %v, {}; setp.lt.u32 %p, %v, %t; @%p bra AGAIN;"
    assert run_body(body.format(1)) == [max(t, 1) for t in range(THREADS)]
    with pytest.raises(faults.EndlessLoop):
        run_body(body.format(0))


@triton.jit
def sign(out):
    tl.store(out, 10 * tl.program_id(1) + tl.program_id(0))


@pytest.mark.parametrize(("reverse", "last"), [(False, 12), (True, 0)])
def test_order_of_programs(gpu, reverse, last):
    out = torch.full((1,), -1)
    gpu.reverse = reverse
    gpu.launch(sign, (3, 2), out.device, out=out, **OPTIONS)
    assert out.item() == last


# Poison


@pytest.mark.parametrize(
    ("write", "use", "what"),
    [
        ("mov.b32 %u, 0;", "add.u32 %v, %u, 1;", "value"),
        ("st.shared.b32 [%own], 0;", "ld.shared.b32 %v, [%own];", "value"),
        ("mov.b32 %u, 0;", "st.shared.b32 [%own], %u; ld.shared.b32 %v, [%own];", "value"),
        ("mov.b32 %u, 0;", "shfl.sync.idx.b32 %v, %u, 3, 31, -1;", "value"),
        ("mov.b32 %u, 0;", "prmt.b32 %v, %u, %u, 0x5410;", "value"),
        ("mov.b32 %u, 0;", "max.f32 %v, %u, 0f00000000;", "value"),  # which would drop a NaN
        ("mov.b32 %u, 0;", "mov.b32 %v, 0; st.shared.b32 [%u], 0;", "address"),
        ("mov.pred %p, 1;", "@%p mov.b32 %v, 0;", "predicate"),
    ],
)
def test_use_of_what_was_never_written(write, use, what):
    run_body(write + use)
    with pytest.raises(faults.PoisonUsed, match=f"the {what}"):
        run_body(use)


def test_poison_that_is_not_selected_is_harmless():
    body = "setp.lt.u32 %p, %t, {}; selp.b32 %v, 5, %u, %p;"
    assert run_body(body.format(THREADS)) == [5] * THREADS
    with pytest.raises(faults.PoisonUsed, match="thread 100"):
        run_body(body.format(100))


@pytest.mark.parametrize(
    ("write", "use"),
    [("mov.b32 %v, 0;", ""), ("st.shared.b32 [%own], 0;", "ld.shared.b32 %v, [%own];")],
)
def test_a_program_inherits_nothing_from_the_one_before(write, use):
    body = f"mov.u32 %u, %ctaid.x; setp.eq.u32 %p, %u, 0; @%p {write} {use}"
    run_body(body, grid=(1,))
    with pytest.raises(faults.PoisonUsed, match=r"program \(1, 0, 0\)"):
        run_body(body, grid=(2,))


# What the emulator does not know


@pytest.mark.parametrize(
    ("known", "unknown"),
    [
        ("add.u32 %v, %t, 1;", "sad.u32 %v, %t, 1, 1;"),
        ("add.s32 %v, %t, 1;", "add.sat.s32 %v, %t, 1;"),
        ("add.u32 %v, %t, 1;", "add.cc.u32 %v, %t, 1;"),
        ("max.f32 %v, %t, %t;", "max.f32 %v, %t, %t, %t;"),
        ("mov.u32 %v, %laneid;", "mov.u32 %v, %clock;"),
        ("setp.eq.u32 %p, %t, 0;", "setp.eq.u32 %p|%p, %t, 0;"),
        ("bar.sync 0;", "bar.sync 1, 64;"),
        ("ret; ld.global.cg.b32 %v, [%out];", "ret; ld.global.nc.b32 %v, [%out];"),
        (".reg .b32 %w;", ".local .b32 spill;"),
    ],
)
def test_unknown_instruction(known, unknown):
    run_body("mov.b32 %v, 0;" + known)
    with pytest.raises(faults.UnknownInstruction, match=r"transpose, PTX line \d+") as raised:
        run_body("mov.b32 %v, 0;\n" + unknown)
    assert str(raised.value).endswith(unknown)
