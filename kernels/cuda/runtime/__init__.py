"""What every CUDA operation needs: a device, its memory, compiling and launching, and recording a step as a graph.

Start at device.py, the interface to a GPU, and then recorded_step.py. Every .cu file includes common.cuh first.
"""
