"""How each format of weights lies in a GPU's memory, and how it is packed and decoded. matmul.cu includes these.

Start at layout.cuh. A format is an entry in `WEIGHT_LAYOUTS` of ../layouts.py, and its cases in quants.cuh.
"""
