"""Running someone else's gathers and scatters through aggregate's passes.

The code gets a `Deferred` for its edge_index. Gathers by it, and functions of one edge, are only
recorded. A scatter by it runs one pass. Any other op has its arguments computed, and runs as it is.
"""
