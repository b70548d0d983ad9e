"""Typed settings for the daemon, from flags, variables and the --config file.

Each setting is declared once, as a field of a flag group in `flags/`. Each module of `sources/` gives values for
settings, `precedence.py` chooses among them, and the groups check them and fill in a `ServeSettings` (`serve.py`).
Start at `loading.py`, which takes those steps in order. Nothing here knows Typer.
"""
