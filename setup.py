"""Builds csrc/ as a plain C library. It needs neither torch nor Python's headers."""

import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]
# python.org's builds aim at macOS 10.9, whose C++ library lacks the aligned `new`.
SYSTEM_FLAGS = {"darwin": ["-mmacosx-version-min=11.0"]}.get(sys.platform, [])
NEEDS_OPENMP = "void probe(int* n) {\n#pragma omp parallel\n*n = _OPENMP;\n}\n"
NAMES_X86 = '#ifdef __x86_64__\nconst char* probe = "built for x86-64";\n#endif\n'


def plan_jobs(sources: list[str], isas: list[str]) -> list[tuple[str, str]]:
    """Each source with its instruction set ("" for plain code), the slowest to compile first.

    A *.simd.cpp file is compiled once for each set: see csrc/core/simd.h. Such files take far
    longer than the others, and among them size is a fair guide.
    """
    by_size = sorted(sources, key=os.path.getsize, reverse=True)
    simd = [source for source in by_size if source.endswith(".simd.cpp")]
    plain = [(source, "") for source in by_size if source not in simd]
    return [(source, isa) for source in simd for isa in isas] + plain


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # The inner dot keeps import tools from taking the library for a Python module.
        return os.path.join(*fullname.split(".")) + ".cpu.so"

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []

    def build_extension(self, ext: Extension) -> None:
        if sys.platform == "win32":
            raise CCompilerError("the C++ kernels need a POSIX system; plain PyTorch will be used")
        openmp, runtime = self.openmp_flags()
        # The compiler is asked, since it may build for a machine other than this one.
        is_x86 = b"built for x86-64" in self.probe(NAMES_X86)
        isas = ["AVX512", "AVX2", "BASELINE"] if is_x86 else ["BASELINE"]

        def compile_one(job: tuple[str, str]) -> list[str]:
            source, isa = job
            return self.compiler.compile(
                [source],
                os.path.join(self.build_temp, isa.lower()),
                macros=[(f"GRAPHFUSE_{isa}", None)] if isa else [],
                include_dirs=["csrc"],
                extra_postargs=FLAGS + SYSTEM_FLAGS + openmp,
            )

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            compiled = list(pool.map(compile_one, plan_jobs(ext.sources, isas)))
        # The linker keeps the first copy of an inline function, so plain code leads.
        objects = [name for names in reversed(compiled) for name in names]
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(ext.name),
            extra_postargs=SYSTEM_FLAGS + runtime,
            target_lang="c++",
        )

    def openmp_flags(self) -> tuple[list[str], list[str]]:
        """For the compiler and for the linker. Without any, the kernels run on one thread."""
        is_linked = os.getenv("GRAPHFUSE_LINK_OPENMP") != "0"  # a portable wheel uses torch's
        choices = [(["-fopenmp"], ["-fopenmp"] if is_linked else [])]
        if sys.platform == "darwin":
            # Apple's Clang takes the flag only through -Xclang. A second runtime would abort the
            # process, so none is linked: the symbols are found at load time, in torch's.
            choices = [(["-Xclang", "-fopenmp"], []), (["-fopenmp"], [])]
        return next((flags for flags in choices if self.probe(NEEDS_OPENMP, *flags)), ([], []))

    def probe(self, code: str, compiling: Sequence[str] = (), linking: Sequence[str] = ()) -> bytes:
        """The library built from `code`, or nothing if that fails."""
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text(code)
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=[*compiling])
                self.compiler.link_shared_object(
                    objects, f"{probe}.so", extra_postargs=[*linking], target_lang="c++"
                )
            except CCompilerError:
                return b""
            return Path(f"{probe}.so").read_bytes()


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=find_packages("python") + find_packages("kernels"),
    ext_modules=[
        Extension(
            "graphfuse._core.cpp.libgraphfuse",
            sorted(path.as_posix() for path in Path("csrc").rglob("*.cpp")),
            optional=True,  # without a compiler, first use says what is missing
        )
    ],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
)
