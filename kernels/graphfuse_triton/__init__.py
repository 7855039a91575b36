"""The Triton kernels of graphfuse and their launchers. Private: any name here may change.

N nodes, D features, E edges, G groups. Tiles are R rows by C columns, and a gather reads B
neighbours of each row at once. No kernel uses atomics or reads what another program of the same
launch writes, and only `layout` waits for the device.
"""
