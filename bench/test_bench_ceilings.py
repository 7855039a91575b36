"""The rates that the processor itself allows."""

import pytest
import torch

from ceilings import LEVELS, Gather
from harness import agreeing_with, cases, quick

TOPIC = "ceilings"


@cases("target", quick("memory in use"), quick("fresh memory"))
def test_copy(harness, target):
    """The system must zero fresh memory first, and the results of an op are fresh."""
    source = torch.randn(500 if harness.toy else 132_534, 256, device=harness.device)
    kept = torch.empty_like(source)
    harness.compare(
        TOPIC,
        f"A copy of {source.nbytes / 1e6:.0f} MB to {target}, read plus written",
        lambda: [source.clone() if target == "fresh memory" else kept.copy_(source)],
        check=agreeing_with([source]),
        moved_bytes=2 * source.nbytes,
    )


@cases("level", *map(quick, LEVELS))
def test_gather(harness, level):
    if harness.on_triton:
        pytest.skip("a CPU's ceiling")
    gather = Gather(level, 1, 1 << 20) if harness.toy else Gather(level, 4 << 30)
    harness.compare(
        TOPIC,
        f"A bare gather of 128-byte rows from {level} ({gather.table.nbytes >> 10:,} KiB)",
        gather,
        check=gather.check,
        moved_bytes=gather.moved_bytes,
    )


@pytest.mark.quick
def test_gather_on_a_gpu(harness):
    if not harness.on_triton:
        pytest.skip("a GPU's ceiling")
    from gpu.ceilings import L2Gather

    gather = L2Gather(harness.device, harness.toy)
    harness.compare(
        TOPIC,
        f"A bare gather of 128-byte rows from L2 ({gather.table.nbytes >> 10:,} KiB)",
        gather,
        check=agreeing_with([gather.exact()]),
        moved_bytes=gather.moved_bytes,
    )
