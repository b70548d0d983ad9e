"""Usage by key, user, model and day, which outlasts the daemon.

Start at `UsageBook` in book.py, which counts in memory and enforces quotas. database.py is its SQLite file, and
report.py what `treadle usage` prints.
"""
