"""The Triton kernels of graphfuse and their launchers. Private: any name here may change.

N nodes (S sources and T targets), D features, E edges, G groups. Tiles are R rows by C columns. No
kernel uses atomics or reads what another program of the same launch writes, and only building a
graph waits for the device.
"""

import sys

_OLDEST = (3, 4)
_REMEDY = (
    "which GPU builds of torch bring from torch 2.8 on; otherwise run: pip install 'triton>=3.4'"
    if sys.platform == "linux"
    else "and PyPI's `triton` package is for Linux and WSL only"
)

try:
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
        raise ImportError(f"found {triton.__version__}")
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"the triton back end needs Triton 3.4 or later ({error}), {_REMEDY}"
    ) from error
