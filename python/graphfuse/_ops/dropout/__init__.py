"""Activation and dropout, alone or as the epilogue of another op."""
