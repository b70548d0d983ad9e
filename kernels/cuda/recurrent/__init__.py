"""The layers that keep a state from row to row: causal convolutions and the gated delta net.

Start at operations.py. A prompt runs the same recurrence as a single token does, so the two round alike.
"""
