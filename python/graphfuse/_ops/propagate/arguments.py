"""What the propagations and their twins in `graphfuse.reference` make of their arguments."""

from torch import Tensor

from ... import _axes


def blame_axis(error: ValueError, x: Tensor) -> ValueError:
    """An error from fitting a graph to x. With more than two axes, the likely cure is another."""
    problem, _, _ = str(error).partition("; ")
    if x.dim() == 2 or "num_nodes" not in problem:
        return error
    return ValueError(f"{problem}; {_axes.advice(x)}")
