"""The daemon's models: which there are, which are loaded, and which gives way to which.

Start at `ModelRegistry` in registry.py. It holds a `RegisteredModel` for each name (registered_model.py). A model has
a `ModelVersion` for each definition that it is given (version.py and version_line.py), and a `ModelInstance` each time
that one is loaded (instance.py). policy.py and core_sharing.py make the decisions, and have no I/O.
"""
