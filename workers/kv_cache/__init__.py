"""The bookkeeping of the KV cache. The keys, values and states are in the backends, and nothing here sees them.

Start at manager.py, which is all that the scheduler sees. It has a group for each kind of state that a model's layers
keep: paged_group.py for full and windowed attention, and recurrent_group.py for recurrent layers. Each group takes from
a pool of its own (page_pool.py), which holds its part of the prefix cache and evicts in `PagePool._evict`.

sequences.py has what a running request holds. context_shift.py says which tokens it drops when it fills its context.
"""
