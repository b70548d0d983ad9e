"""What a worker is told at its start.

Start at `WorkerConfig` in worker_config.py. pinning.py puts the worker on its CPUs and NUMA nodes, and fingerprint.py
checks that it has opened the same model as the daemon.
"""
