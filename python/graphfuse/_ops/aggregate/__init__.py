"""Any message that a user writes, reduced over each node's edges."""
