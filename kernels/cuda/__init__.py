"""The CUDA backend: our own kernels, compiled by NVRTC through CuPy, for sm_75 and later.

Start at backend.py, which turns each operation of `Backend` into launches. layouts.py gives the sizes of arrays in a
GPU's memory. The folders have the same jobs as those of kernels/cpu: runtime, formats, matmul, attention and sampling.
"""
