"""Workers on an existing Ray cluster of several machines, which is what `--ray-address` asks for.

Start with joined_ray.py, the `Cluster`. node_connection.py starts a worker on a node, as a node_actor.py actor. The
actor gets the model through model_cache.py, from the daemon's model_transfer.py. resources.py and node_layouts.py say
how many workers each node has room for.
"""
