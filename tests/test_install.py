"""What the build asks of each platform's compiler, and what a user is told when it failed."""

import ctypes
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch


@pytest.mark.parametrize(
    ("platform", "built", "advice"),
    [
        ("win32", False, "do not support Windows, with any compiler"),
        ("darwin", False, "xcode-select"),
        ("darwin", True, "this torch has none"),
        ("linux", False, "GCC or Clang"),
        ("linux", True, "cannot be loaded"),
    ],
)
def test_advice_when_the_library_does_not_load(cpp, tmp_path, monkeypatch, platform, built, advice):
    from graphfuse._core.cpp import _load

    if built:
        (tmp_path / "library.so").touch()
    monkeypatch.setattr(torch.backends.openmp, "is_available", lambda: False)
    with mock.patch.object(sys, "platform", platform), pytest.raises(ImportError, match=advice):
        _load(tmp_path / "library.so")


def test_a_library_without_openmp_warns(cpp, monkeypatch):
    from graphfuse._core import cpp as module

    prototype = ctypes.CFUNCTYPE

    def unthreaded(*types):
        return lambda name: int if name[0] == "gf_is_threaded" else prototype(*types)(name)

    monkeypatch.setattr(ctypes, "CFUNCTYPE", unthreaded)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.warns(RuntimeWarning, match="built without OpenMP"):
        runpy.run_path(module.__file__, run_name=f"{module.__name__}.again")


@pytest.mark.parametrize(
    ("platform", "accepted", "linked"),
    [
        ("linux", ["-fopenmp"], ["-fopenmp"]),
        ("darwin", ["-Xclang", "-fopenmp"], []),
        ("darwin", ["-fopenmp"], []),
        ("darwin", [], []),
    ],
)
def test_macos_links_no_openmp_runtime(monkeypatch, platform, accepted, linked):
    pytest.importorskip("setuptools", "77")
    monkeypatch.chdir(Path(__file__).parents[1])
    with mock.patch("setuptools.setup"):
        command = runpy.run_path("setup.py")["BuildKernels"]
    build = mock.Mock(probe=lambda code, compiling, linking: compiling == accepted)
    with mock.patch.object(sys, "platform", platform):
        assert command.openmp_flags(build) == (accepted, linked)


def test_macos_builds_for_a_system_that_has_the_aligned_new(monkeypatch):
    pytest.importorskip("setuptools", "77")
    monkeypatch.chdir(Path(__file__).parents[1])
    build = mock.MagicMock(build_temp="build", openmp_flags=lambda: ([], []))
    with mock.patch("setuptools.setup"), mock.patch.object(sys, "platform", "darwin"):
        command = runpy.run_path("setup.py")["BuildKernels"]
        command.build_extension(build, mock.Mock(sources=["csrc/core/buffer.cpp"]))
    for step in (build.compiler.compile, build.compiler.link_shared_object):
        assert "-mmacosx-version-min=11.0" in step.call_args.kwargs["extra_postargs"]


PRIVATE_RUNTIME = """
import ctypes
from unittest import mock

def entry(library):
    return ctypes.cast(getattr(library, "omp_get_thread_num", None), ctypes.c_void_p).value

with mock.patch.object(ctypes, "RTLD_GLOBAL", ctypes.RTLD_LOCAL):
    import torch
assert entry(ctypes.CDLL(None)) is None
import graphfuse._core.cpp
assert entry(ctypes.CDLL(None)) == entry(ctypes.CDLL(torch._C.__file__)) is not None
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="is about Linux's loader")
def test_a_runtime_that_torch_keeps_private_is_shared_too(cpp):
    subprocess.run([sys.executable, "-c", PRIVATE_RUNTIME], check=True)
