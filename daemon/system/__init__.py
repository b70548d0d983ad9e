"""The operating system, as the daemon meets it: cores, memory, GPUs, signals, logs, threads and text files.

The modules stand alone, except that `machine.py` builds on `topology.py`. Start there for what a worker may use.
"""
