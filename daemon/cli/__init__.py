"""The `treadle` command: one module a subcommand."""

import os
import sys

# The kernels have their own threads. These libraries would each start an idle pool when they are imported.
ONE_THREAD = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def main() -> None:
    for name, value in ONE_THREAD.items():
        os.environ.setdefault(name, value)
    try:
        from treadle.daemon.cli.app import run  # after the variables, and where an early Ctrl-C is caught

        sys.exit(run())
    except KeyboardInterrupt:
        sys.exit(130)
