import os

import pytest
import torch

# torch 2.8 refuses a matrix product under deterministic algorithms without this.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when the kernels are imported

import graphfuse as gf
from graphfuse._core import backends
from graphfuse._ops.propagate import cpp_plan
from interpreter_speed import patch_once_for_each_launch
from support import poison_allocations

poison_allocations()
if os.getenv("TRITON_INTERPRET") == "1" and not backends.why_not("triton", torch.device("cpu")):
    patch_once_for_each_launch()

# CI sets this, so that a back end that fails to load cannot pass as a skip.
REQUIRE_BACKENDS = os.getenv("GRAPHFUSE_REQUIRE_BACKENDS") == "1"


def device_of(backend):
    return torch.device("cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")


def skip_unless_available(backend):
    if problem := backends.why_not(backend, device_of(backend)):
        (pytest.fail if REQUIRE_BACKENDS else pytest.skip)(f"{backend} back end: {problem}")


@pytest.fixture(params=backends.NAMES)
def backend(request):
    """Runs the test once on each back end."""
    skip_unless_available(request.param)
    with gf.use_backend(request.param):
        yield request.param


@pytest.fixture
def device(backend):
    return device_of(backend)


@pytest.fixture
def cpp():
    """Runs the test on the C++ back end."""
    skip_unless_available("cpp")
    with gf.use_backend("cpp"):
        yield


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def isa(request, monkeypatch, cpp):
    from graphfuse._core import cpp as library

    if request.param not in library.SUPPORTED_ISAS:
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setattr(library, "isa", library.ISAS.index(request.param))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def force_plan(monkeypatch, cpp):
    """force_plan(**fields) makes the C++ back end use that Plan, whatever the sizes."""

    def force(**fields):
        def choose(size, num_edges, row_bytes, steps, caches):
            return cpp_plan.Plan(renumber=steps > 1, **fields)

        monkeypatch.setattr(cpp_plan, "choose", choose)
        monkeypatch.setattr("graphfuse._graph.cpp.PASSES_BEFORE_CLUSTERING", 0)

    return force


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _whole_graphs_need_torch_2_11(request, monkeypatch):
    """On an older torch, skips a test at the point where it asks Dynamo for a whole graph."""
    if torch.__version__ >= "2.11" or request.node.get_closest_marker("old_torch"):
        return

    def skip_if(option, default, function):
        def call(*arguments, **options):
            if options.get(option, default):
                pytest.skip(f"{option}=True needs torch 2.11")
            return function(*arguments, **options)

        return call

    monkeypatch.setattr(torch, "compile", skip_if("fullgraph", False, torch.compile))
    monkeypatch.setattr(torch.export, "export", skip_if("strict", True, torch.export.export))


def pytest_runtest_setup(item):
    if item.get_closest_marker("old_torch") and torch.__version__ >= "2.11":
        pytest.skip("is about a torch before 2.11")
