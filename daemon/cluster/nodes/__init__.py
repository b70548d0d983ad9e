"""What `treadle cluster` runs: this machine as a node of a Ray cluster, with a token and TLS.

Start with node_supervisor.py, which keeps a ray_node.py process alive. head.py asks the cluster's head about its nodes.
records.py and cluster_token.py are what is stored between commands.
"""
