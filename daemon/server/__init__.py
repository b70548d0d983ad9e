"""Puts the daemon together: the HTTP server, its routes and credentials, and the registry of models.

Start at `lifecycle.py`, which runs it from start to exit. `routes.py` is the table of every route.
"""
