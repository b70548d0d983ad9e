"""Drafts for speculative decoding: guesses at a request's next tokens, which one step of the model then verifies.

Start at `Drafter` in drafter.py. ngrams.py drafts from a request's own text. model_drafter.py drafts with a draft model
or an MTP head, whose passes draft_runner.py runs. It weighs the chances in acceptance.py against the times in costs.py.
workers/engine/speculation.py asks the drafters, and workers/models/drafts/ reads their files.
"""
