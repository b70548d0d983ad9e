"""One module for each subcommand of `treadle`. A command's docstring is its help.

`treadle --help` imports them all, so each imports the rest of the daemon only when it runs.
"""
