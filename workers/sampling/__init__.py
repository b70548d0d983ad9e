"""From logits to tokens, for all the rows of a step at once.

Start with stages.py, the table of everything that a sampler chain can hold. chain.py plans a request's chain from its
parameters, state.py keeps what a request needs between tokens, and sampler.py runs a step's rows.

A stage runs in one of two places. While a row has its full vocabulary it stays on the backend (full_vocabulary.py).
After a top-k only its candidates remain, and the rest of its chain runs on the host (kernels/host/).

A GPU runs the common chains from start to end by itself, with no call to sampler.py. device_chain.py says which.
"""
