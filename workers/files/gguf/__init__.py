"""Reads GGUF files, which are untrusted.

Start at model_file.py: `open_gguf` returns a `ModelFile`, with a model's metadata and tensors. header.py parses the
bytes, and overrides.py applies `--override-kv`.
"""
