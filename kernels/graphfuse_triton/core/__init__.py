"""What the kernels of every op share: launching, tiles, and the loop over edges."""
