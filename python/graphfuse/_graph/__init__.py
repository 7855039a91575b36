"""From what users call a graph to the operator that a back end applies."""
