"""The Triton kernels of graphfuse and their launchers. Private: any name here may change.

N nodes (S sources and T targets), D features, E edges, G groups. Tiles are R rows by C columns. No
kernel uses atomics or reads what another program of the same launch writes, and only building a
graph waits for the device.
"""
