"""`DropoutKernels` in Triton, and the epilogue that other ops' passes call."""

from .elementwise import dropout

__all__ = ["dropout"]
