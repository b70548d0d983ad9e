"""Which signals drain the daemon and which stop it, and how its other processes are spared."""

import asyncio
import signal
import threading


class Signals:
    def __init__(self) -> None:
        self.asked, self.insisted = asyncio.Event(), asyncio.Event()  # to stop; to stop at once
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, self._hear, number)
        # A supervisor may send SIGTERM to the whole group or cgroup, and a drain needs its workers. Ray's processes
        # set their own handlers, but keep the mask that they inherit. So only this one thread takes the signal.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        threading.Thread(target=threading.Event().wait, name="signals", daemon=True).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def _hear(self, number: int) -> None:
        if number != signal.SIGTERM or self.asked.is_set():
            self.insisted.set()
        self.asked.set()
