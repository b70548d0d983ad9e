"""Which GGUF keys and tensors a checkpoint's layers become. Start at standard.py, which the other modules build on.

Each function raises KeyError for a setting that is missing, and ValueError for one that it cannot convert.
"""
