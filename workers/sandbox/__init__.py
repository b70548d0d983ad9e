"""Runs a function on untrusted text in a child process, with limits on its processor time, memory and stack.

Chat templates and grammars come from users and from model files, and can run for ever. parent.py has `Sandbox`, which
callers use, and child.py is the program that it starts.
"""
