"""Graph attention: GAT, GATv2 and the scaled dot product."""
