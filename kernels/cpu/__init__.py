"""The CPU backend: C kernels on a thread pool, with the instruction set chosen at run time.

Start with backend.py, which turns each operation of `Backend` into a struct of api.h. library.py loads the compiled C,
and memory.py allocates the weights and buffers. The subfolders hold the C sources, grouped by job.
"""
