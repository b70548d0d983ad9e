"""Turns one layer of a file's header into blocks.

standard.py does so for any layer of attention and a feed-forward block, by the fields of an `Architecture`: start
there. A family that needs more has a module of its own. reader.py gives them all the file's keys and tensors, checked.
"""
