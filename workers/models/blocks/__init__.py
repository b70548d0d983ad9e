"""The blocks that layers are made of, such as attention or a mixture of experts.

A block is a frozen dataclass. Its fields declare the weights, buffers and state that it needs, and its `run` calls the
backend's operations on them. The loader and the memory planner both read those fields, and nothing else lists them.
Start at block.py, and then declarations.py.
"""
