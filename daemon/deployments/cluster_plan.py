"""Plans a pipeline over several nodes, for `treadle plan`: those of a running cluster, or some that are described."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from treadle.daemon.cluster.errors import WorkerLostError
from treadle.daemon.cluster.joined.joined_ray import JoinedRay
from treadle.daemon.cluster.pipeline.host import PipelineHost
from treadle.daemon.settings.serve import ServeSettings, read_spec, worker_config
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.memory.stage_planner import StageDevice
from treadle.workers.memory.stage_split import most_stages
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import TreadleError

Report = dict[str, Any]
PlanOn = Callable[[ServeSettings, Sequence[StageDevice]], Report]  # `plan_report`, for some settings and devices


def survey_cluster(settings: ServeSettings, file: ModelFile) -> list[StageDevice]:
    """Join the cluster of --ray-address, and measure the places that a stage could take."""
    assert settings.ray_address
    cluster = JoinedRay(settings.ray_address, settings)
    asyncio.run(cluster.start(first_workers=0))
    host = PipelineHost(cluster, settings, file, read_spec(settings, file))
    places = host.nodes.places()
    if len(places) < settings.stage_count:
        raise TreadleError(f"the cluster has room for {len(places)} of {settings.stage_count} stages: join more nodes")
    config = worker_config(settings, str(file.path), gpus=0)
    try:
        return [device for _, device in host.survey(config, places, needed=settings.stage_count) if device]
    except WorkerLostError as error:
        raise TreadleError(f"a node could not be measured: {error}") from None


def propose_stages(
    settings: ServeSettings, nodes: Sequence[StageDevice], spec: ModelSpec, plan_on: PlanOn
) -> Report | None:
    """Return the plan with the fewest stages that fits these nodes, for a model that fits none of them alone."""
    for stage_count in range(2, min(len(nodes), most_stages(spec)) + 1):
        report = plan_on(replace(settings, stage_count=stage_count), nodes)
        if report["fits"]:
            advice = f"The model fits no single node, so this plan needs --pipeline-parallel-size {stage_count}."
            return report | {"reasons": [advice, *report["reasons"]]}
    return None
