"""Where workers run, and how the daemon reaches them. Only this package imports Ray.

Start with interface.py, which says what a `Cluster` is. There are three:

- embedded.py: a private Ray on this machine, which is the default.
- joined/: an existing Ray cluster of several machines (`--ray-address`).
- in_process.py: threads of the daemon, with no Ray (`--in-process`).

this_machine.py has what the first and the last have in common. pipeline/ spreads a worker over several
places of any of them.

nodes/ implements `treadle cluster`, which makes several machines into a Ray cluster. isolation.py keeps every Ray that
Treadle starts from contacting anything outside.

In Ray's terms, a node is one machine, the head is the node that keeps the cluster's state, a raylet is the process that
manages a node, and an actor is an object that lives in a process of its own.
"""
