"""A worker on a node of someone's cluster, which reports its machine and finds its model before it starts."""

import os
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.daemon.cluster.actor import WorkerActor
from treadle.daemon.cluster.joined.model_cache import Part, Want, obtain
from treadle.daemon.system.machine import Machine, inspect_machine
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.errors import TreadleError

# Ray ends a dead daemon's actors, but only while its head is alive and can reach them.
LEASE_SECONDS = 30


class NodeActor(WorkerActor):
    def __init__(self, parts: list[Part]) -> None:
        self._steps = obtain(parts)
        self._idle_seconds = 0
        threading.Thread(target=self._expire, name="lease", daemon=True).start()

    def machine(self) -> Machine:
        return inspect_machine()

    def configure(self, config: WorkerConfig) -> None:
        """Call it before the first `step`."""
        self._config = config

    def step(self, answer: Any) -> Want | str | None:
        """Returns what it wants next, or why it cannot start, or None once the worker is loading."""
        self.renew()
        try:
            return self._steps.send(answer)
        except StopIteration as end:
            super().__init__(self._settled(end.value))
            return None
        except TreadleError as error:
            return str(error)

    def renew(self) -> int:
        self._idle_seconds = 0
        return os.getpid()

    def quit(self) -> None:
        os._exit(0)

    def _settled(self, folder: Path) -> WorkerConfig:
        return replace(self._config, model_path=str(folder / Path(self._config.model_path).name))

    def _expire(self) -> None:
        while self._idle_seconds < LEASE_SECONDS:  # counted, so that a machine which was paused blames nobody
            time.sleep(1)
            self._idle_seconds += 1
        self.quit()
