"""Compiles this folder's C and C++ once, and keeps the result beside Triton's own cache."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import triton


def build(name, source, flags, headers=()):
    """The path of a shared library called `name`."""
    compiler = os.getenv("CC", "cc") if source.suffix == ".c" else os.getenv("CXX", "c++")
    command = [compiler, "-shared", "-fPIC", *flags]
    # The macros tell the compiler's version, and what -march=native means on this machine.
    listing = [*command, "-dM", "-E", "-x", "c" if source.suffix == ".c" else "c++", os.devnull]
    macros = sorted(subprocess.check_output(listing).splitlines())
    texts = [path.read_bytes() for path in (source, *headers)]
    digest = hashlib.sha256(repr((command, macros, texts)).encode()).hexdigest()[:24]

    folder = Path(triton.knobs.cache.dir, f"graphfuse-tests-{digest}")
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / name
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers all arrive at once
        if not library.exists():
            subprocess.run([*command, source, "-o", folder / "partial"], check=True)
            (folder / "partial").rename(library)
    return library
