"""Paged flash attention, RoPE and the KV cache's pages.

Start at cache.cuh for the layout, and then attention.cu. tasks.py divides a step's attention among thread blocks.
"""
