"""Where workers run, and how the daemon reaches them. Only this package imports Ray.

Start with interface.py, which says what a `Cluster` is. There are three:

- embedded.py: a private Ray on this machine, which is the default.
- joined/: an existing Ray cluster of several machines (`--ray-address`).
- in_process.py: threads of the daemon, with no Ray (`--in-process`).

nodes/ is behind `treadle cluster`, which makes machines into such a cluster. isolation.py keeps every Ray that Treadle
starts from contacting anything outside.
"""
