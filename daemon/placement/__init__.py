"""How many workers a machine gets, and which of its cores and memory each one has.

Start at `policy.py`, the pure function from a machine's cores and NUMA nodes (`system/topology.py`) to placements.
`description.py` puts both into words. A worker pins itself, in `workers/config/pinning.py`.
"""
