"""Node statistics and ResNorm."""
