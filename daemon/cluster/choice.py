"""Chooses the cluster that the settings ask for. Only that cluster's modules are imported, to keep the start quick."""

from collections.abc import Sequence

from treadle.daemon.cluster.interface import Cluster
from treadle.daemon.cluster.this_machine import ThisMachine
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.threads import run_in_thread


async def choose_cluster(settings: ServeSettings, models: Sequence[ServeSettings]) -> Cluster:
    """A cluster that is yet to be started. Call it before a model is fetched, so that a bad flag costs no download."""
    if settings.ray_address:
        from treadle.daemon.cluster.joined.joined_ray import JoinedRay

        return JoinedRay(settings.ray_address, settings)
    machine = await run_in_thread("machine", lambda: ThisMachine.inspect(settings, models))
    if settings.in_process:
        from treadle.daemon.cluster.in_process import InProcessCluster

        return InProcessCluster(machine)
    from treadle.daemon.cluster.embedded import EmbeddedRay

    return EmbeddedRay(machine, settings)
