"""The parts of sampling that run on the host for every backend, whichever device holds the logits.

history.py keeps a request's token history for the penalties and DRY. candidates.py runs the sampler's stages on the
candidates that a top-k has brought to the host. Both wrap C that is in kernels/cpu/sampling/, and is built into the
CPU's library.
"""
