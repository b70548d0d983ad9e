"""Measuring a model: perplexity, retrieval, and the search for the best RoPE setting."""
