"""The operations that take a value, a head or a row at a time: norms, activations and gathers.

Start at operations.py, which launches the kernels of rows.cu.
"""
