"""The operator's routes: health probes (health.py), /metrics (metrics.py), and /workers (worker_control.py)."""
