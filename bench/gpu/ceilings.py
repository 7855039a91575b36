"""What this card can do at best: copy a matrix, and gather rows that lie in L2.

The gather shares no code with graphfuse's. It reads no ids and writes one number for each lane.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfuse_triton.core import runtime

from .cases import Size
from .timing import Answer, Candidate, Results, Row, checked, timed

COLUMNS = 32  # of float32: 128 bytes
SHAPES = [(4, 4), (4, 8), (8, 4), (8, 16)]  # warps in a program, loads in flight for each thread
_RATE_FILE = "l2_gather_rate.json"
_MULTIPLIERS = 0x7FEB352D, 0x2C1B3C6D


@triton.jit
def bare_gather_kernel(
    table: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    SHIFT: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOADS: tl.constexpr,
) -> None:
    """out[lane] = the sum of `count` rows of the table, which a hash picks."""
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    total = tl.full((LANES, COLUMNS), 0, tl.float32)
    done = tl.full((), 0, tl.int32)
    while done < count:
        for load in tl.static_range(LOADS):
            bits = (lane * count + done + load).to(tl.uint32) * FIRST
            row = (((bits ^ (bits >> 15)) * SECOND) >> SHIFT).to(tl.int32)
            entries = table + row[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            total += tl.load(entries, cache_modifier=".cg")  # a hit in L1 would flatter L2
        done += LOADS
    tl.store(out + lane, tl.sum(total, 1))


class Gather:
    def __init__(self, size: Size) -> None:
        tuning = runtime.tuning_on(size.device)
        # Unasked, ptxas keeps to 32 registers, which hold only four loads.
        self.options = {"maxnreg": 128} if tuning.registers else {}
        # At most a third of L2, since each half of an H100's keeps its own copy of what it reads.
        rows = tuning.cache_bytes // 3 // (4 * COLUMNS)
        bits = max(rows.bit_length() - 1, 1)
        self.shift, self.table = 32 - bits, torch.randn(1 << bits, COLUMNS, device=size.device)
        self.lanes, self.count = (32, 16) if size.toy else (1 << 18, 512)
        self.bytes = self.lanes * self.count * self.table[0].nbytes

    def answer(self) -> Answer:
        (first, second), word = _MULTIPLIERS, (1 << 32) - 1
        lane, sums = torch.arange(self.lanes, device=self.table.device), self.table.double().sum(1)
        total = sums.new_zeros(self.lanes)
        for done in range(self.count):
            bits = (lane * self.count + done) * first & word
            total += sums[((bits ^ (bits >> 15)) * second & word) >> self.shift]
        case = f"L2 gather rate: random rows of 128 bytes from {self.table.nbytes / 2**20:g} MiB"
        return Answer(case, (total,))

    def run(self, warps: int, loads: int) -> Results:
        out, lanes = self.table.new_empty(self.lanes), 4 * warps  # 16 bytes for each thread
        bare_gather_kernel[(self.lanes // lanes,)](
            self.table, out, self.count, self.shift, *_MULTIPLIERS, lanes, COLUMNS, loads,
            num_warps=warps, **self.options,
        )  # fmt: skip
        return (out,)


def copy_of(x: Tensor, case: str) -> Candidate:
    out = torch.full_like(x, torch.nan)
    return checked(Answer(case, (x.double(),)), "one copy", lambda: lambda: (out.copy_(x),))


def with_rate(row: Row, moved_bytes: int, column: str = "GB/s") -> Row:
    return row | {column: moved_bytes / row["ms"] / 1e6} if "ms" in row else row


def rows(size: Size, scratch: Path) -> Iterator[Row]:
    x = torch.randn(size.rows, size.width, device=size.device)
    copy = copy_of(x, f"Copy rate: float32, {size.rows:,} x {size.width}, read and written")
    yield with_rate(timed(copy, size), 2 * x.nbytes)

    gather, best = Gather(size), 0.0
    answer = gather.answer()
    for shape in SHAPES:
        name = "{} warps, {} loads in flight".format(*shape)
        candidate = checked(answer, name, lambda shape=shape: lambda: gather.run(*shape))
        yield (row := with_rate(timed(candidate, size), gather.bytes))
        best = max(best, row.get("GB/s", 0.0))
    if best:
        (scratch / _RATE_FILE).write_text(json.dumps(best))


def l2_gather_rate(scratch: Path) -> float | None:
    """In GB/s: the best that `rows` measured."""
    path = scratch / _RATE_FILE
    return json.loads(path.read_text()) if path.exists() else None
