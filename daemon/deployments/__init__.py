"""A served model and its workers.

Start at `Deployment` in deployment.py, which is where a route gets all that belongs to its model. Its `WorkerPool`
(worker_pool.py) keeps the workers alive, and carries frames between them and the router.
"""
