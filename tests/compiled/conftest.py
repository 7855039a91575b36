"""These tests need kernels that were defined for the compiler, so a process of their own."""

import pytest
import torch
import triton


@pytest.hookimpl(tryfirst=True)
def pytest_collect_file():
    if triton.knobs.runtime.interpret:
        raise pytest.UsageError(
            "tests/compiled cannot run under Triton's interpreter. "
            "Run it alone: TRITON_INTERPRET=0 pytest tests/compiled"
        )


@pytest.fixture(autouse=True)
def _fresh_memory_is_nan():
    """In this mode `torch.empty` and its kin give NaN, or the largest integer."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    yield
    torch.set_deterministic_debug_mode(previous)
