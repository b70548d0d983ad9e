"""Finds a model's files, and reads them.

Start at sources/resolve.py, which turns `-m` or `-hf` into the path of a GGUF file, and has convert/ make one from a
safetensors checkpoint. Then gguf/model_file.py opens that file, for everything else to read.
"""
