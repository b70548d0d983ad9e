"""Converts a transformers checkpoint in safetensors to a GGUF file, without torch.

Start at `convert` in converter.py. layout.py plans the file's tensors from config.json, and weights.py matches the
checkpoint's weights to them. Most other modules turn one kind of setting into GGUF's keys. A new architecture is an
entry in model_types.py.
"""
