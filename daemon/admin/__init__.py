"""The operator's routes: health probes, /metrics, /workers (worker_control.py) and /models (model_control.py)."""
