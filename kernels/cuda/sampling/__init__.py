"""Sampling's operations on logits that stay on the GPU, so that only candidates or a token come back.

Start at logits.py. It launches edits.cu, which changes single logits, and logits.cu, which reduces whole rows.

device_sampler.py launches chains.cu, which runs the common sampler chains from start to end with no help from the host.
"""
