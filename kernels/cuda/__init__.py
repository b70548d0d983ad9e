"""The CUDA backend: our own kernels, compiled by NVRTC through CuPy, for sm_75 and later."""
