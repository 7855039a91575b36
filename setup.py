"""Builds csrc/ as a plain C library. It needs neither torch nor Python's headers."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # The inner dot keeps import tools from taking the library for a Python module.
        return os.path.join(*fullname.split(".")) + ".cpu.so"

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []

    def build_extension(self, ext: Extension) -> None:
        openmp = ["-fopenmp"] if self.has_openmp() else []

        def compile_one(source: str) -> list[str]:
            return self.compiler.compile(
                [source], self.build_temp, include_dirs=["csrc"], extra_postargs=FLAGS + openmp
            )

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = [name for names in pool.map(compile_one, ext.sources) for name in names]
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), extra_postargs=openmp, target_lang="c++"
        )

    def has_openmp(self) -> bool:
        """Apple's Clang has none; the kernels then run on one thread."""
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text("#include <omp.h>\nint probe() { return omp_get_thread_num(); }\n")
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_shared_object(
                    objects, f"{probe}.so", extra_postargs=["-fopenmp"], target_lang="c++"
                )
            except CCompilerError:
                return False
        return True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=find_packages("python") + find_packages("kernels"),
    ext_modules=[
        Extension(
            "graphfuse._backends.cpp.libgraphfuse",
            sorted(path.as_posix() for path in Path("csrc").rglob("*.cpp")),
            optional=True,  # without a compiler, first use says what is missing
        )
    ],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
)
