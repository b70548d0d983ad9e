"""The declarations of the settings, in flag groups by subject. `serve.py` lists those of `treadle serve`.

A group's fields are the flags as they were given. Its `apply` checks them, and returns a `ServeSettings` with them
filled in. `treadle --help` imports these modules, so they import NumPy, pydantic and the workers only where needed.
"""
