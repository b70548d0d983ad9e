"""Keeps KV pages and recurrent states outside a worker's pools: in host memory, and on disk, where they outlive it.

Start at tiered_cache.py, which is all that the runtime sees. On the engine's thread, saver.py chooses what to copy out
of the pools, and restorer.py holds a prompt back while its pages are read. The reading and writing are in tiers.py, on
other threads. store.py has the interface of a tier, and host_store.py and disk_store.py implement it.

namespace.py says which workers may share pages. slot_commands.py serves llama-server's save, restore and erase.
"""
