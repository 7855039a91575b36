"""GCN+ and every other polynomial in the normalised adjacency."""
