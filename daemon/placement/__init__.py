"""How many workers a machine gets, and which of its cores and memory each one has.

`topology.py` reads the cores and NUMA nodes from sysfs. `policy.py` is the pure function from those to placements, and
the place to start reading. `wording.py` puts both into words. A worker pins itself, in `workers/config/pinning.py`.
"""
