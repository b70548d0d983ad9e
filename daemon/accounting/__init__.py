"""The ledger, which records what each tenant holds and has used. Admission, preemption and charging all read it.

- ledger.py finds a tenant's account, and keeps what is counted across tenants. Start there.
- account.py is one tenant's holdings and usage, and its limits.
- bill.py charges one request to its account, from its admission to its finish.

Nothing here does I/O, and everything is called on the event loop, except that a thread pool's own threads read and
charge an account's preparation time.
"""
