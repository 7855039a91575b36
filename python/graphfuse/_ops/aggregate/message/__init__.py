"""From a user's function to what a back end runs.

trace.py records the function as Nodes, each of which one_edge.py has tested. rewrites.py moves work
from the edges to the nodes. If the kernels have all that is left, lowering.py makes it a program.
"""
