"""What the daemon and a worker say to each other.

The daemon sends an `EngineRequest` (requests.py), and gets `GenerationEvent`s back (events.py). They travel in the
frames of frames.py. Both sides also use errors.py, and fair_cache.py to divide a cache among tenants.
"""
