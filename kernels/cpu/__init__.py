"""The CPU backend: C kernels on a thread pool, with the instruction set chosen at run time."""
