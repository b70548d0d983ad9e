"""The daemon without its HTTP server, on which the Python API and `treadle batch` are built.

Start with `OfflineDaemon` in `offline_daemon.py`. It answers the bodies of the routes in `routes.py` through the same
dialects as the server does, so that a request is checked, computed and formatted alike.
"""
