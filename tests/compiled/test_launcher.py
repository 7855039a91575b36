"""What the CUDA driver receives, against what graphfuse asked to launch."""

import struct
from unittest.mock import patch

import compiled_cases as cases
import hooks
import null_driver
import pytest
import torch
import triton.language as tl

import graphfuse as gf

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")


@pytest.fixture
def driver():
    with null_driver.active() as driver:
        yield driver


def parameter_bytes(kind, value):
    if isinstance(value, torch.Tensor):
        return struct.pack("P", value.data_ptr())
    return struct.pack(hooks.SCALAR_FORMATS[kind], value)


def checked_launch(driver, launch):
    """`launch`, followed by a comparison of what the driver got with the arguments."""

    def check(kernel, grid, device, **arguments):
        with driver.recording() as launches:
            launch(kernel, grid, device, **arguments)
        (received,) = launches
        compiled = kernel.warmup(grid=grid, **arguments)  # the variant that Triton would choose
        passed = hooks.passed_arguments(compiled, arguments)
        parameters = [parameter_bytes(kind, value) for _, kind, value in passed]
        null_scratch = [bytes(8)] * (len(received.parameters) - len(parameters))
        assert received == null_driver.Received(
            function=compiled.function,
            name=kernel.fn.__name__,
            grid=(*grid, 1, 1)[:3],
            block=(32 * arguments["num_warps"], 1, 1),
            shared_bytes=compiled.metadata.shared,
            stream=driver.stream,
            parameters=parameters + null_scratch,
        )

    return check


# These are among test_kernels.py's cases for sm_90, so Triton has less to compile.
@pytest.mark.parametrize(
    ("call", "width", "dtype", "tuning"),
    [
        (cases.resnorm, 256, torch.float32, "small graph"),
        (cases.edge_dropout, 7, torch.float32, "small graph"),
        (cases.learnable_weights, 47, torch.bfloat16, "large graph"),
        (cases.every_step_repulsion, 256, torch.float32, "large graph"),
    ],
)
def test_each_launch_arrives_as_asked(driver, call, width, dtype, tuning):
    """Later rounds meet whatever the first has cached, with other tensors, sizes and streams."""
    # Weighted degrees come from a kernel, and the host would reject what it left unwritten.
    normalization = None if call is cases.learnable_weights else "sym"
    with hooks.launching(checked_launch(driver, hooks.current_launch())), hooks.tuned_for(tuning):
        for driver.stream, num_nodes in [(0, 601), (0x7F00_0000_1000, 601), (0x2000, 640)]:
            before = driver.launches
            function, *inputs = call(cases.problem(width, dtype, num_nodes, normalization))
            out = function(gf, *(x.requires_grad_() for x in inputs))
            forward = driver.launches
            out.backward(torch.ones_like(out))
            assert before < forward < driver.launches


@hooks.declare_kernel("out")
def _scalars(x: tl.tensor, out: tl.tensor, whole: tl.int64, real: tl.float64):
    tl.store(out, whole + real if x is None else tl.load(x))


def launch_scalars(launch, out, x=None, whole=5):
    options = {"num_warps": 2, "enable_fp_fusion": False}
    launch(_scalars, (3, 2), out.device, x=x, out=out, whole=whole, real=0.1, **options)


def test_a_new_type_or_alignment_gets_its_own_kernel(driver):
    launch = checked_launch(driver, hooks.current_launch())
    out = torch.zeros(4)
    for _ in range(2):
        launch_scalars(launch, out)
        launch_scalars(launch, out[1:])
        launch_scalars(launch, out.double())
        launch_scalars(launch, out, x=out)
        launch_scalars(launch, out, whole=-(2**40) - 1)


@pytest.mark.parametrize(
    "change",
    [{"grid": (2, 3)}, {"whole": 7}, {"real": 0.10000000149}, {"out": torch.zeros(4)}],
    ids=lambda change: next(iter(change)),
)
def test_a_launch_that_strays_is_noticed(driver, change):
    def stray(kernel, grid, device, **arguments):
        hooks.current_launch()(kernel, device=device, **{"grid": grid, **arguments, **change})

    with pytest.raises(AssertionError):
        launch_scalars(checked_launch(driver, stray), torch.zeros(4))


@pytest.mark.parametrize(("covered", "profiled"), [(True, False), (False, False), (True, True)])
def test_only_a_covered_triton_that_no_profiler_watches_is_bypassed(driver, covered, profiled):
    launch, out, seen = hooks.current_launch(), torch.zeros(4), []
    if covered and not hooks.launches_directly():
        pytest.skip("this Triton is newer than DIRECT_VERSIONS")
    launch_scalars(launch, out)
    before = driver.launches
    with (
        hooks.launching_directly(covered),
        hooks.launch_hook(seen.append if profiled else None),
        patch.object(_scalars, "run", wraps=_scalars.run) as ordinary,
    ):
        launch_scalars(launch, out)
    assert driver.launches == before + 1
    assert ordinary.call_count == (0 if covered and not profiled else 1)
    assert len(seen) == profiled
