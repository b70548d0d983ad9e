"""Reads the model that drafts for another: a draft model, or an MTP (multi-token prediction) head.

Start at `read_served_spec` in served_spec.py. workers/drafts/ runs what is read here.
"""
