"""The lines that only CUDA tensors reach, run against stand-ins."""

from types import SimpleNamespace
from unittest.mock import Mock, PropertyMock

import pytest
import torch
from triton_cases import Problem

from graphfuse import _backends
from graphfuse._backends import triton as backend
from graphfuse_triton import runtime

GPU = torch.device("cuda", 0)


@pytest.fixture
def driver(monkeypatch):
    """Triton's `driver.active` on a machine with a working GPU."""
    config, active = Mock(), PropertyMock()
    type(config).active = active
    monkeypatch.setattr("triton.runtime.driver", config)
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(runtime, "why_no_launch", runtime.why_no_launch.__wrapped__)
    monkeypatch.setattr(_backends, "_automatic", _backends._automatic.__wrapped__)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.delenv("GRAPHFUSE_BACKEND", raising=False)
    return active


@pytest.mark.usefixtures("driver")
def test_only_a_gpu_runs_compiled_kernels():
    assert _backends.name_for(GPU) == "triton"
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        backend.check_device(torch.device("cpu"))


def test_without_a_c_compiler_auto_falls_back_and_says_why(driver):
    driver.side_effect = RuntimeError("Failed to find C compiler.")
    with pytest.warns(RuntimeWarning, match="Failed to find C compiler.*gcc"):
        assert _backends.name_for(GPU) == "torch"


@pytest.mark.usefixtures("driver")
def test_a_gpu_too_old_for_triton_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 0))
    with pytest.raises(RuntimeError, match="compute capability 7"):
        backend.check_device(GPU)


def test_ordered_weights_are_kept_for_each_stream_and_never_from_a_capture(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    problem = Problem(20, 1, torch.float32)
    problem.weight = problem.weight.as_subclass(OnGpu)
    adjacency = problem.operator(weighted=True).adjacency

    def ordered(stream, capturing=False):
        current = SimpleNamespace(cuda_stream=stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
        return backend._ordered_weight(adjacency, False)

    captured = ordered(1, capturing=True)
    assert ordered(1) is not captured
    assert ordered(1) is ordered(1)
    assert ordered(2) is not ordered(1)
