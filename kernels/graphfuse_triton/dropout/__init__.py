"""`DropoutKernels` in Triton, and the epilogue that other ops' passes call."""

from .elementwise import dropout
from .rectifier import rectify

__all__ = ["dropout", "rectify"]
