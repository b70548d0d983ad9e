"""A daemon whose workers die of certain prompts, as they would of a fault in a kernel."""

import os
import time

from tests.support.altered import altered_workers
from treadle.workers.protocol.errors import TreadleError

POISONS = {"crash": 381, "error": 382, "hang": 383, "unsendable": 380}  # as the second of a prompt's two tokens


def poisonable_command(folder):
    """Return the command for `serving`."""
    return altered_workers(folder, __name__)


def install():
    """Make this process's forward pass fail when a batch holds one of `POISONS`, or its worker refuse the frame."""
    from treadle.workers.models.transformer import Transformer
    from treadle.workers.protocol.frames import CommandFrame
    from treadle.workers.runtime import watchdog
    from treadle.workers.runtime.worker import Worker

    watchdog.MIN_HANG_SECONDS = 1
    forward = Transformer.forward

    def poisoned(model, *arguments):
        rows = model.batch.rows.count
        second_tokens = model.batch.tokens[:rows][model.batch.positions[:rows] == 1]
        if POISONS["crash"] in second_tokens:
            os._exit(139)
        if POISONS["error"] in second_tokens:
            raise TreadleError("a kernel failed")
        if POISONS["hang"] in second_tokens:
            time.sleep(999)
        forward(model, *arguments)

    Transformer.forward = poisoned
    send = Worker.send

    def send_unless_poisoned(worker, frame):
        if any(request.prompt[1:] == (POISONS["unsendable"],) for request in CommandFrame.unpack(frame).submit):
            raise MemoryError("no room for the frame")
        send(worker, frame)

    Worker.send = send_unless_poisoned
