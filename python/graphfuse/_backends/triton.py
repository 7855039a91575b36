"""Whether the kernels of the `graphfuse_triton` package can be loaded."""

import sys

OLDEST = (3, 4)
_REMEDY = (
    "which GPU builds of torch bring from torch 2.8 on; otherwise run: pip install 'triton>=3.4'"
    if sys.platform == "linux"
    else "and PyPI's `triton` package is for Linux and WSL only"
)

try:
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST:
        raise ImportError(f"found {triton.__version__}")
    from graphfuse_triton.core.runtime import why_not as why_not
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"the triton back end needs Triton 3.4 or later ({error}), {_REMEDY}"
    ) from error
