"""The sum, mean, maximum or minimum over each node's neighbours."""
