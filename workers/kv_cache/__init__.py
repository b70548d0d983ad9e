"""The bookkeeping of the KV cache. The keys and values themselves are in the backends, and nothing here sees them.

page_pool.py has the pool of pages and the prefix cache. A page is evicted in `PagePool._evict`, least recently used
first. context_shift.py says which tokens a sequence drops when it fills its context.
"""
