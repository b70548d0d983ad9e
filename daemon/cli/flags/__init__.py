"""The bridge from flag groups to Typer (start at `typer_options.py`), and the flags that only a client command has."""
