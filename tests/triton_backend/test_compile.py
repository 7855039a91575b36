"""What the compiler makes of the real launches, for four GPUs. None needs to be present."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton_cases  # noqa: F401 (skips or fails without Triton)

import graphfuse_triton

pytestmark = pytest.mark.compiles


def on_one_worker(*targets):
    return [pytest.param(target, marks=pytest.mark.xdist_group(target)) for target in targets]


@pytest.fixture(scope="module", params=on_one_worker("sm_80", "sm_90", "gfx942", "gfx1100"))
def kernels(request, tmp_path_factory):
    # Another process, because a kernel is defined either for the interpreter or for the compiler.
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton")),
    }
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), request.param]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_kernel_compiles(kernels):
    source = "".join(f.read_text() for f in Path(graphfuse_triton.__file__).parent.rglob("*.py"))
    assert {k["kernel"] for k in kernels} == set(re.findall(r"def (\w+_kernel)\(", source))


def test_no_register_spills(kernels):
    assert [k["case"] for k in kernels if k["spilled_bytes"]] == []


def test_no_atomics(kernels):
    assert [k["case"] for k in kernels if k["atomics"]] == []


def test_no_recompilation_for_another_graph_size(kernels):
    assert [k["case"] for k in kernels if not k["first_size"]] == []


def gathers_of(kernels):
    return [k for k in kernels if k["neighbours"] and k["row_bytes"]]


def test_gather_loops_load_128_bits_at_any_width(kernels):
    one_column = 8  # bytes; `degrees` gathers it
    gathers = [k for k in gathers_of(kernels) if k["row_bytes"] > one_column]
    assert any("D = 47" in k["case"] for k in gathers)
    for k in gathers:
        # A step loops over a hub's pieces and over edges.
        assert len(k["loops"]) == 1 + k["has_pieces"], k
        for loop in k["loops"]:
            assert loop["wide_loads"] >= k["neighbours"], k
            # For each neighbour at most: its id, weight, scale, and an affine map.
            assert loop["loads"] - loop["wide_loads"] <= 6 * k["neighbours"], k


def test_gather_loops_never_wait_for_another_thread_at_any_width(kernels):
    gathers = gathers_of(kernels)
    assert min(k["row_bytes"] for k in gathers) == 4
    assert [k["case"] for k in gathers if any(loop["exchanges"] for loop in k["loops"])] == []


def test_gat_loads_whole_heads_and_no_thread_hears_from_another(kernels):
    """So its backward has no dot product for each edge."""
    passes = [k for k in kernels if k["kind"] == "gat" and k["neighbours"] and k["width"] == 32]
    assert [(k["kernel"], k["walks_pieces"]) for k in passes] == [
        (kernel, walks_pieces)
        for kernel in ("attention_kernel", "attention_gradient_kernel")
        for walks_pieces in (True, False)
    ]
    for k in passes:
        assert not any(loop["exchanges"] for loop in k["loops"]), k
        loop = max(k["loops"], key=lambda loop: loop["loads"])  # the others add up pieces
        assert loop["wide_loads"] == k["neighbours"], k
        assert loop["loads"] <= 4 * k["neighbours"], k  # an id, a row, and two for the scalars


def test_streaming_passes_load_128_bits_from_aligned_rows(kernels):
    aligned = [k for k in kernels if k["row_bytes"] and k["row_bytes"] % 16 == 0]
    assert {"row_stats_kernel", "affine_kernel", "edge_dots_kernel", "epilogue_kernel"} <= {
        k["kernel"] for k in aligned
    }
    assert [k["case"] for k in aligned if k["wide_loads"] < 2] == []


def at_the_papers_width(kernels, name):
    chosen = [k for k in kernels if k["kernel"] == name and "D = 256, torch.float32" in k["case"]]
    assert chosen
    return chosen


def test_row_statistics_need_no_barrier(kernels):
    assert [k for k in at_the_papers_width(kernels, "row_stats_kernel") if k["barriers"]] == []


@pytest.mark.parametrize("kernels", on_one_worker("sm_90"), indirect=True)
def test_a_linear_step_fits_64_registers_and_spares_l2(kernels):
    steps = [k for k in at_the_papers_width(kernels, "step_kernel") if not k["takes_stats"]]
    assert max(k["registers"] for k in steps) <= 64
    assert min(k["hints"] for k in steps) >= 2  # on H and on the result
