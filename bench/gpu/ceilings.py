"""The rate at which this card gathers rows that lie in L2.

The gather shares no code with graphfuse's. It reads no ids and writes one number for each lane.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfuse._tools.cli.measure import seconds
from graphfuse_triton.core import runtime

COLUMNS = 32  # of float32: 128 bytes
SHAPES = [(4, 4), (4, 8), (8, 4), (8, 16)]  # warps in a program, loads in flight for each thread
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


class L2Gather:
    """Runs in the fastest of SHAPES."""

    def __init__(self, device: torch.device, toy: bool) -> None:
        tuning = runtime.tuning_on(device)
        # Unasked, ptxas keeps to 32 registers, which hold only four loads.
        self.options = {"maxnreg": 128} if tuning.registers else {}
        # At most a third of L2, since each half of an H100's keeps its own copy of what it reads.
        rows = tuning.cache_bytes // 3 // (4 * COLUMNS)
        bits = max(rows.bit_length() - 1, 3)
        self.shift, self.table = 32 - bits, torch.randn(1 << bits, COLUMNS, device=device)
        self.lanes, self.count = (32, 16) if toy else (1 << 18, 512)
        self.moved_bytes = self.lanes * self.count * self.table[0].nbytes
        runs = [partial(self._run, *shape) for shape in SHAPES]
        for run in runs:
            run()  # compiles
        self._fastest = min(runs, key=lambda run: seconds(run, device, 3))

    def __call__(self) -> tuple[Tensor]:
        return self._fastest()

    def exact(self) -> Tensor:
        (first, second), word = _MULTIPLIERS, (1 << 32) - 1
        lane, sums = torch.arange(self.lanes, device=self.table.device), self.table.double().sum(1)
        total = sums.new_zeros(self.lanes)
        for done in range(self.count):
            bits = (lane * self.count + done) * first & word
            total += sums[((bits ^ (bits >> 15)) * second & word) >> self.shift]
        return total

    def _run(self, warps: int, loads: int) -> tuple[Tensor]:
        out, lanes = self.table.new_empty(self.lanes), 4 * warps  # 16 bytes for each thread
        bare_gather_kernel[(self.lanes // lanes,)](
            self.table, out, self.count, self.shift, *_MULTIPLIERS, lanes, COLUMNS, loads,
            num_warps=warps, **self.options,
        )  # fmt: skip
        return (out,)
