"""What every other part of graphfuse builds on. It knows nothing of graphs or of any op."""
