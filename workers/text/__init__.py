"""Turns text into tokens, and generated tokens back into text.

On the way in, the daemon encodes a prompt with `Tokenizer` (tokenizer.py), after chat/ has applied the chat template.
On the way out, a worker gives each new token to a `Detokenizer` (detokenizer.py).

Stop strings are matched in stops.py, by `StopStringMatcher.push`. The tokens that end a generation are
`Vocabulary.end_token_ids` (vocabulary.py).
"""
