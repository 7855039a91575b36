"""Sharing torch's OpenMP threads. A second pool would compete with them for the cores."""

import ctypes
import os

from .. import compat


class _Symbol(ctypes.Structure):
    """`Dl_info` of <dlfcn.h>."""

    _fields_ = (("library", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def expose_torchs_runtime() -> None:
    """Makes a library that is loaded later bind to the runtime that torch uses, if it has one.

    Most builds of torch do that themselves, but its aarch64 wheel of 2.9 keeps the runtime private.
    """
    # A lookup in one library goes on through those that it depends on.
    entry = getattr(ctypes.CDLL(compat.core_library), "omp_get_thread_num", None)
    found = _Symbol()
    if entry is not None and ctypes.CDLL(None).dladdr(entry, ctypes.byref(found)):
        ctypes.CDLL(os.fsdecode(found.library), ctypes.RTLD_GLOBAL)
