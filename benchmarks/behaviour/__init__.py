"""Records what the `treadle` command does, so that two source trees can be shown to behave alike.

    python -m benchmarks.behaviour record /tmp/recordings/old --tree ../old-tree
    python -m benchmarks.behaviour record /tmp/recordings/new --tree .
    python -m benchmarks.behaviour compare /tmp/recordings/old /tmp/recordings/new

The recorder imports nothing from `treadle`. It runs the command and speaks HTTP, so one copy of it records any tree.
A recording is a folder with a JSON file for each section, which maps the name of a case to its outcome. Floats are
exact, so compare only recordings that were made on one machine, from one folder of models.

Start reading at `__main__.py`. `sections/` holds the cases. `command.py` runs the command, `client.py` calls a server,
`outcomes.py` removes what varies between runs, and `compare.py` finds the differences.
"""
