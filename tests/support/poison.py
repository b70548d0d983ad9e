"""A daemon whose workers die of certain prompts, as they would of a fault in a kernel."""

import os
import time

from tests.support.altered import altered_workers
from treadle.workers.protocol.errors import TreadleError

POISONS = {"crash": 381, "error": 382, "hang": 383}  # as the second of a prompt's two tokens


def poisonable_command(folder):
    return altered_workers(folder, __name__)


def install():
    from treadle.workers.models.transformer import Transformer
    from treadle.workers.runtime import watchdog as pulse

    forward, pulse.LEAST_HANG_SECONDS = Transformer.forward, 1

    def poisoned(model):
        rows = model.batch.rows.count
        second = model.batch.tokens[:rows][model.batch.positions[:rows] == 1]
        if POISONS["crash"] in second:
            os._exit(139)
        if POISONS["error"] in second:
            raise TreadleError("a kernel failed")
        if POISONS["hang"] in second:
            time.sleep(999)
        forward(model)

    Transformer.forward = poisoned
