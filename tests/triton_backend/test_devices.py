"""The lines that only CUDA tensors reach, run against stand-ins."""

import functools
import sys
from unittest.mock import Mock, PropertyMock

import pytest
import torch
import triton_cases  # noqa: F401 (skips or fails without Triton)

from graphfuse._core import backends
from graphfuse_triton.core import runtime

GPU = torch.device("cuda", 0)


@pytest.fixture
def driver(monkeypatch):
    """Triton's `driver.active` on a machine with a working GPU."""
    config, active = Mock(), PropertyMock()
    type(config).active = active
    monkeypatch.setattr(runtime, "driver", config)
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(backends, "why_not", backends.why_not.__wrapped__)
    monkeypatch.setattr(backends, "_automatic", backends._automatic.__wrapped__)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.delenv("GRAPHFUSE_BACKEND", raising=False)
    return active


@pytest.mark.usefixtures("driver")
def test_only_a_gpu_runs_compiled_kernels():
    assert backends.name_for(GPU) == "triton"
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        backends.require("triton", torch.device("cpu"))


def test_without_a_c_compiler_auto_falls_back_and_says_why(driver):
    driver.side_effect = RuntimeError("Failed to find C compiler.")
    with pytest.warns(RuntimeWarning, match="Failed to find C compiler.*gcc"):
        assert backends.name_for(GPU) == "torch"


@pytest.mark.usefixtures("driver")
def test_a_gpu_too_old_for_triton_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 0))
    with pytest.raises(RuntimeError, match="compute capability 7"):
        backends.require("triton", GPU)


@pytest.mark.parametrize("lanes", [32, 64])
def test_the_sizes_of_l2_and_of_a_warp_are_the_devices(monkeypatch, lanes):
    card = Mock(L2_cache_size=6 << 20, warp_size=lanes)
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    tuning = runtime._default_tuning.__wrapped__(GPU)
    assert (tuning.cache_bytes, tuning.warp_size, tuning.registers) == (6 << 20, lanes, None)


@pytest.mark.usefixtures("driver")
def test_an_older_triton_gets_one_warning_and_the_plain_path(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.3.1")
    for name in ("graphfuse_triton", "graphfuse_triton.core", "graphfuse_triton.core.runtime"):
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(backends, "_automatic", functools.cache(backends._automatic))
    with pytest.warns(RuntimeWarning, match=r"Triton 3\.4 or later \(found 3\.3\.1\)") as warned:
        assert [backends.name_for(GPU) for _ in range(3)] == ["torch"] * 3
    assert len(warned) == 1
