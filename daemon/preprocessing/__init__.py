"""Turns a request's text and settings into what a worker takes: tokens, masks, grammars and `SamplingParams`.

Everything here needs the model's tokenizer, which `ServedModel` in served_model.py holds. It may block, so it runs off
the event loop.
"""
