"""Measures a model, for `treadle perplexity` and `treadle rope --tune`.

perplexity.py scores a text, passkey.py tests retrieval from far back in a context, and rope_tuner.py searches for the
RoPE setting with the lowest perplexity.
"""
