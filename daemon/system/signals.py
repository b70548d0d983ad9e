"""Which signals drain the daemon and which stop it, and how its child processes are shielded from SIGTERM."""

import asyncio
import logging
import signal
import threading

log = logging.getLogger(__name__)


class ShutdownSignals:
    """Turns signals into two events. A first SIGTERM asks for a drain; a second, SIGINT or SIGHUP, to stop at once."""

    def __init__(self) -> None:
        self.stop_requested = asyncio.Event()  # to stop, by a drain or at once
        self.immediate_stop_requested = asyncio.Event()  # to stop at once
        signal_numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal_numbers.append(signal.SIGHUP)
        for signal_number in signal_numbers:
            asyncio.get_running_loop().add_signal_handler(signal_number, self._on_signal, signal_number)
        _shield_children_from_sigterm()

    def _on_signal(self, signal_number: int) -> None:
        is_immediate = signal_number != signal.SIGTERM or self.stop_requested.is_set()
        when = "at once" if is_immediate else "once the open calls are answered"
        log.info("received %s: stopping %s", signal.Signals(signal_number).name, when)
        if is_immediate:
            self.immediate_stop_requested.set()
        self.stop_requested.set()


def _shield_children_from_sigterm() -> None:
    """Blocks SIGTERM in this thread and in all that it starts later, and leaves one idle thread to take it.

    A service manager may send SIGTERM to the whole process group or cgroup, and a drain needs its workers. Ray's
    processes set their own handlers, but keep the mask that they inherit.
    """
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    threading.Thread(target=threading.Event().wait, name="signals", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
