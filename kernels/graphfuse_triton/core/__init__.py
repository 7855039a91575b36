"""What the kernels of every op share: launching, tiles, and the gather."""
