"""The child process of a `Sandbox`: `python -m treadle.workers.sandbox.child MODULE:FUNCTION CPU_SECONDS`.

Each line of its input is the function's arguments as JSON. It answers each with a line of JSON, `[text, error]`, and
ends when its input does.
"""

import json
import resource
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name

MAX_MEMORY_BYTES = 1 << 30
STACK_BYTES = 1 << 20  # less than any thread of a worker has, so what does not overflow here will not there
_MAX_ERROR_CHARACTERS = 500


def _serve(function: Callable[..., tuple[str, str]], cpu_seconds: float) -> None:
    """Call the function for each line of input."""
    for line in sys.stdin.buffer:
        # Processor time, so that a busy machine fails nobody. The signal ends the process, even within a C call.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            text, error = function(*json.loads(line))
        except MemoryError:
            text, error = "", f"needed more than {MAX_MEMORY_BYTES >> 20} MiB of memory"
        signal.setitimer(signal.ITIMER_PROF, 0)
        one_line_error = " ".join(error[:_MAX_ERROR_CHARACTERS].split())
        print(json.dumps([text, one_line_error]), flush=True)


def main(function_name: str, cpu_seconds: float) -> None:
    """Set the limits, and serve on a new thread, since only that can be given a size of stack."""
    function = resolve_name(function_name)
    for limit, size_bytes in ((resource.RLIMIT_AS, MAX_MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):  # a lower limit is in force already, or the system has none to set
            resource.setrlimit(limit, (size_bytes, size_bytes))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve, args=(function, cpu_seconds)).start()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
