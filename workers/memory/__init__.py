"""The memory planner: which layers go on which device, and how large the KV pool is. It reads no weight.

Start at `plan_memory` in planner.py. footprint.py counts the bytes that layers take on a device, gpu_placement.py
divides them among the GPUs, and batch_defaults.py has the default sizes of a step.

stage_planner.py plans a worker that is a pipeline, and stage_split.py divides the layers among its stages.
"""
