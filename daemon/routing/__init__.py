"""Which request runs next, on which worker, and what happens when a worker is lost. Nothing here does I/O.

- router.py queues requests and leases them the workers' slots. Start there.
- worker_choice.py chooses the worker for a request, in `choose_worker`, with prefix_tracker.py and worker_index.py.
- fair_queue.py orders the waiting requests.
- preemption.py says who is owed slots or pages, and who gives way.
- failover.py is the whole policy for lost workers.
- autoscaler.py says how many workers there should be.

deployments/worker_pool.py connects all this to real workers.
"""
