"""From a GGUF file to a forward pass."""
