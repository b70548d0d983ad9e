"""HTTP: one module a dialect, over shared parsing and streaming."""
