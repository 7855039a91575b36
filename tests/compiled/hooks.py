"""Every private name of graphfuse and of Triton that this folder relies on."""

import importlib
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import triton

import graphfuse as gf
import graphfuse_triton
from graphfuse._core import backends
from graphfuse_triton.core import runtime
from graphfuse_triton.core.config import CUDA

# None of these changes the shape of a tile. They send a graph of a few hundred nodes down the
# paths that a card takes only for a large one.
TUNINGS = {
    "small graph": CUDA,
    "large graph": CUDA._replace(
        cache_bytes=100_000,  # wide rows are gathered in column slabs
        piece=32,  # hubs are cut
        small_edges=0,  # rows are sorted by length
        window=256,  # in several windows
        launch_programs=2,  # launches come in parts
        head_programs=50,  # a program takes several tiles
        node_run=64,  # sums over nodes have two levels
    ),
}
TUNINGS["shared rows"] = CUDA._replace(ways=4, evict_ids=True, cache_bytes=0)  # for the sweep

# For `struct`, by the names that Triton's signatures use.
SCALAR_FORMATS = {
    "i1": "?",
    "u1": "?",
    "i32": "i",
    "u32": "I",
    "i64": "q",
    "u64": "Q",
    "fp32": "f",
    "fp64": "d",
}


def tuned_for(name):
    return runtime.use_tuning(TUNINGS[name])


@contextmanager
def triton_on_cpu_tensors():
    """Selects the Triton back end and has it accept CPU tensors."""
    if runtime.INTERPRETED:
        raise RuntimeError("the kernels were defined for the interpreter: set TRITON_INTERPRET=0")
    with patch.object(backends, "why_not", lambda *_: None), gf.use_backend("triton"):
        yield


def declare_kernel(*matrices):
    return runtime.kernel(*matrices)


def current_launch():
    return runtime.launch


def launching(launch):
    """Sends every launch to `launch(kernel, grid, device, **arguments)`."""
    return patch.object(runtime, "launch", launch)


def launches_directly():
    return runtime.launches_directly


def launching_directly(allowed):
    return patch.object(runtime, "launches_directly", allowed)


def launch_hook(hook):
    """As a profiler sets one."""
    knobs = triton.knobs.runtime
    return patch.object(knobs, "launch_enter_hook", hook or knobs.launch_enter_hook)


def all_kernels():
    """The Python function of each `*_kernel` in the package."""
    root = Path(graphfuse_triton.__file__).parent
    paths = [path.relative_to(root.parent).with_suffix("") for path in root.rglob("*.py")]
    modules = [importlib.import_module(".".join(p.parts).removesuffix(".__init__")) for p in paths]
    return {
        value.fn
        for module in modules
        for name, value in vars(module).items()
        if name.endswith("_kernel") and isinstance(value, triton.JITFunction)
    }


def triton_driver(driver):
    """Unlike `set_active`, can be undone on a machine where Triton finds no driver of its own."""
    config = triton.runtime.driver
    return patch.object(config, "_active" if hasattr(config, "_active") else "active", driver)


def passed_arguments(compiled, arguments):
    """(name, Triton's type, value) of each argument that was not compiled into the kernel."""
    defaults = {p.name: p.default for p in compiled.src.fn.params if p.has_default}
    values = defaults | arguments
    signature = compiled.src.signature.items()
    return [(name, kind, values[name]) for name, kind in signature if kind != "constexpr"]
