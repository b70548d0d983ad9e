"""The `treadle` command. Nothing else in the daemon imports it.

`app.py` has the table of commands, and `commands/` has a module for each. The flags that set up a daemon or a model are
declared in `settings/flags/`, and `flags/typer_options.py` shows them to Typer.
"""

import gc
import os
import sys

# The kernels have their own threads. These libraries would each start an idle pool when they are imported.
SINGLE_THREAD_ENV = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# Imports, and a long chat, make tens of thousands of objects with no cycles to free. At Python's default of 700,
# garbage collections would walk them again and again.
GC_THRESHOLD_OBJECTS = 20_000
EXIT_INTERRUPTED = 130  # as a shell reports a program that SIGINT ended


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    gc.set_threshold(GC_THRESHOLD_OBJECTS)
    for name, value in SINGLE_THREAD_ENV.items():
        os.environ.setdefault(name, value)
    try:
        from treadle.daemon.cli.app import run  # after the variables, and where an early Ctrl-C is caught

        sys.exit(run())
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
