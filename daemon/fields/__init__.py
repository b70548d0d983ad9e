"""Reads JSON fields into typed values, for request bodies and for the flags that set their defaults.

Start at `RequestFields` in model.py. There is no HTTP here, and no model.
"""
