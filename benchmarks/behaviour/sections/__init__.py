"""The sections of a recording. Each module's `record` runs its cases, and returns their outcomes by name."""
