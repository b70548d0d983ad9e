"""A worker on a node of a joined cluster, which reports its machine and obtains its model before it starts."""

import os
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.daemon.cluster.actor import WorkerActor
from treadle.daemon.cluster.joined.adapter_transfer import AdapterReceiver
from treadle.daemon.cluster.joined.model_cache import TransferPart, TransferRequest, obtain_model
from treadle.daemon.cluster.ray_gpus import show_all_gpus
from treadle.daemon.placement.inventory import Inventory
from treadle.daemon.system.gpus import measure_gpus_in_child
from treadle.daemon.system.machine import inspect_machine
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.adapters import PackedAdapter
from treadle.workers.protocol.errors import TreadleError

# An actor ends itself if the daemon does not call `renew_lease` for this long. This is not the router's lease.
# Ray ends a dead daemon's actors too, but only while its head is alive and can reach them.
LEASE_SECONDS = 30


def take_inventory(measures_gpus: bool) -> Inventory:
    """What this node has. It runs in any of Ray's processes there."""
    if not measures_gpus:
        return Inventory(inspect_machine())
    show_all_gpus()
    return Inventory(inspect_machine(), measure_gpus_in_child())


class NodeActor(WorkerActor):
    """A `WorkerActor` that must obtain its model before it starts.

    The daemon calls `inventory`, then `configure`, and then `transfer_step` until the model is here and is loading.
    """

    def __init__(self, files: list[list[TransferPart]]) -> None:
        """`files` has the parts of the model, and then those of its draft if that is a file of its own."""
        self._files = files
        self._transfers = [obtain_model(parts) for parts in files]
        self._folders: list[Path] = []  # of those that are here
        self._adapters = AdapterReceiver()
        super().__init__(self._adapters.read)
        self._seconds_since_renewal = 0
        threading.Thread(target=self._quit_when_lease_expires, name="lease", daemon=True).start()

    def inventory(self, measures_gpus: bool) -> Inventory:
        return take_inventory(measures_gpus)

    def configure(self, config: WorkerConfig) -> None:
        self._config = config

    def transfer_step(self, answer: Any) -> TransferRequest | str | None:
        """Take the answer to the last request. Returns the next request, an error, or None once a file is here.

        After the last file, the worker loads.
        """
        self.renew_lease()
        try:
            return self._transfers[len(self._folders)].send(answer)
        except StopIteration as end:
            self._folders.append(end.value)
            if len(self._folders) == len(self._transfers):
                self.start(self._local_config())
            return None
        except TreadleError as error:
            return str(error)

    def wanted_adapter(self) -> PackedAdapter | None:
        """Wait a little for the worker to want an adapter. The daemon then calls `adapter_step` until that is here."""
        return self._adapters.next_wanted()

    def adapter_step(self, answer: Any) -> TransferRequest | None:
        return self._adapters.step(answer)

    def renew_lease(self) -> int:
        """Keep the actor alive for another `LEASE_SECONDS`. Returns its pid."""
        self._seconds_since_renewal = 0
        return os.getpid()

    def quit(self) -> None:
        os._exit(0)

    def _local_config(self) -> WorkerConfig:
        config = self._config.moved_to(self._folders)
        files = zip(self._files, self._folders, strict=True)
        has_holes = any(part.holes and part.path.parent != folder for parts, folder in files for part in parts)
        return replace(config, stage=config.stage and replace(config.stage, has_partial_files=has_holes))

    def _quit_when_lease_expires(self) -> None:
        # The seconds are counted, not read from a clock, so that a pause of this machine does not end the lease.
        while self._seconds_since_renewal < LEASE_SECONDS:
            time.sleep(1)
            self._seconds_since_renewal += 1
        self.quit()
