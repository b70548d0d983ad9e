"""The program behind a `Sandbox`: `sandboxed.py MODULE:FUNCTION CPU_SECONDS`.

Each line in is the function's arguments as JSON, and each line out its `[text, error]`. It ends with its input.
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


def _serve(function: Callable[..., tuple[str, str]], cpu_seconds: float) -> None:
    for line in sys.stdin.buffer:
        # Processor time, so that a busy machine fails nobody. The signal ends the process, even within a C call.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            text, error = function(*json.loads(line))
        except MemoryError:
            text, error = "", f"needed more than {MAX_MEMORY_BYTES >> 20} MiB of memory"
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([text, " ".join(error[:500].split())]), flush=True)


def main(name: str, cpu_seconds: float) -> None:
    function = resolve_name(name)
    for limit, size in ((resource.RLIMIT_AS, MAX_MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):  # a lower limit is in force already, or the system has none to set
            resource.setrlimit(limit, (size, size))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve, args=(function, cpu_seconds)).start()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
