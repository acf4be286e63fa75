"""The fast path. `fusion` joins layers, `plain` defines what the joined layers compute, and `seam`
lets a kernel from `cpu` stand in for each of those functions.
"""
