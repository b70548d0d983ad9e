"""One worker's stages: where they go, which layers each has, and the replacement of those that are lost."""

import logging
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

from treadle.daemon.cluster.errors import WorkerLostError
from treadle.daemon.cluster.interface import Reservation, WorkerResources
from treadle.daemon.cluster.pipeline.stage import RunningStage
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.memory.stage_planner import PipelinePlan, PipelinePlanner, StageDevice
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.stages.links import StageSession

if TYPE_CHECKING:
    from treadle.daemon.cluster.pipeline.host import PipelineHost

log = logging.getLogger(__name__)

PlaceName = tuple[str, int]  # A node's address and an index among its shares, which stay when the node comes back.


def name_of(place: WorkerResources) -> PlaceName:
    return place.node, place.index


class Pipeline:
    """The stages of one worker. It is planned once, and outlives the loss of any stage.

    One `PipelineConnection` after another uses it. Any thread may `close` it.
    """

    def __init__(self, host: "PipelineHost", config: WorkerConfig) -> None:
        self.stages: list[RunningStage] = []  # in order, once they have been started
        self.is_suspended = False  # Its last connection has failed, and left it for the next.
        self.is_closed = False
        self.is_waiting = False  # for a place for a lost stage, having found none
        self._host = host
        self._config = config
        self._planner = PipelinePlanner(config, host.spec)
        self._plan: PipelinePlan | None = None
        self._places: list[WorkerResources] = []
        self._reservations: dict[WorkerResources, Reservation | None] = {}  # for every place that it has had
        self._session_numbers = count(1)
        self._lock = threading.Lock()  # for the stages' sessions, and against a `close` while a stage is being added

    @property
    def held_places(self) -> set[PlaceName]:
        """Those of its stages, and the GPUs that its placement groups still hold."""
        held = [*self._places, *(place for place in list(self._reservations) if place.gpus)]
        return set() if self.is_closed else set(map(name_of, held))

    def start_stages(self) -> Iterator[None]:
        """Start each stage that is lost, or all at first. It yields whenever it waits for a node or a process."""
        if not self.stages:
            yield from self._start_all()
        for stage in self.stages.copy():
            if stage.is_lost:
                yield from self._replace(stage)

    def begin_session(self) -> int:
        """Link the stages, which must all have loaded, in a ring. Return the new session's number."""
        with self._lock:
            number = next(self._session_numbers)
            for stage, next_stage in zip(self.stages, [*self.stages[1:], self.stages[0]], strict=True):
                stage.connection.begin_session(StageSession(number, next_stage.connection.address()))
        return number

    def end_session(self) -> None:
        """Have the stages drop all requests, and keep their weights. It does not block."""
        with self._lock:
            number = next(self._session_numbers)
            for stage in self.stages:
                if stage.state in ("ready", "silent"):
                    stage.connection.begin_session(StageSession(number))

    def close(self) -> None:
        """End every stage, and wait for a while until they have gone."""
        with self._lock:
            self.is_closed = True
            reservations, self._reservations = self._reservations, {}
        for closing in [stage.close_in_background() for stage in self.stages]:
            closing.join()
        for reservation in filter(None, reservations.values()):
            with suppress(Exception):  # The cluster is gone.
                reservation.release()

    def _start_all(self) -> Iterator[None]:
        try:
            while not (devices := (yield from self._take_first_places())):
                yield
            self._plan = self._planner.plan(devices, self._host.stage_shares)
            if self._plan.problem:
                raise TreadleError(self._plan.problem)
            self._reserve(self._places)
            stages: list[RunningStage] = []
            try:
                stages += (self._start(index, place) for index, place in enumerate(self._places))
            finally:
                self._adopt(stages)
        except Exception:
            self.close()  # The next try is planned afresh.
            raise

    def _take_first_places(self) -> Generator[None, None, list[StageDevice]]:
        """Take a place for each stage, and return their devices. Return none if too few places are free."""
        host = self._host
        free = host.free_places(self)
        if len(free) < host.stage_count:
            return []
        places, devices = [], []
        for place, device in host.survey(self._config, free, needed=host.stage_count):
            yield
            if device:
                places.append(place)
                devices.append(device)
                if len(devices) == host.stage_count and not self._planner.plan(devices, host.stage_shares).problem:
                    break  # The others need not be measured.
        chosen = self._planner.choose(devices, host.stage_count, host.stage_shares)
        with host.places_lock:
            if not {places[index] for index in chosen} <= set(host.free_places(self)):  # Another has taken some.
                return []
            self._places = [places[index] for index in chosen]
        return [devices[index] for index in chosen]

    def _replace(self, lost: RunningStage) -> Iterator[None]:
        closing = lost.close_in_background()
        while not (place := self._find_place(lost)):
            if not self.is_waiting:
                log.warning("%s", lost.explain("it waits for that node, or for another with room for its layers"))
                self.is_waiting = True
            self._give_way_to_an_earlier_pipeline()
            yield
        self.is_waiting = False
        while place.node_id == lost.place.node_id and closing.is_alive():  # The node may lack the memory for both.
            yield
        self._reserve([place])
        self._adopt([self._start(lost.index, place) if stage is lost else stage for stage in self.stages])

    def could_be_completed_by(self, devices: Sequence[StageDevice]) -> bool:
        """Whether it is waiting, and each of its lost stages would have room on one of these devices."""
        if self.is_closed or not (self.is_waiting and self._plan):
            return False
        unused = list(devices)
        for layers in [stage.layers for stage in self.stages if stage.is_lost]:
            device = next((each for each in unused if self._planner.has_room(each, layers, self._plan.sizes)), None)
            if device is None:
                return False
            unused.remove(device)
        return True

    def _give_way_to_an_earlier_pipeline(self) -> None:
        """Close, if its places would complete one that waits too. Otherwise each would keep what the other lacks."""
        places = [stage.place for stage in self.stages if stage.state == "ready"]
        present = [place for place in places if place in self._host.nodes.places()]
        devices = [device for _, device in self._host.survey(self._config, present, needed=0) if device]
        if any(earlier.could_be_completed_by(devices) for earlier in self._host.pipelines_before(self)):
            self.close()
            raise WorkerLostError("its other nodes go to another worker that has lost a stage")

    def _find_place(self, lost: RunningStage) -> WorkerResources | None:
        """Take a place with room for a lost stage's layers: its own if it can, unless its node may be cut off."""
        assert self._plan
        others = {name_of(place) for index, place in enumerate(self._places) if index != lost.index}

        def candidates() -> list[WorkerResources]:
            return [place for place in self._host.free_places(self) if name_of(place) not in others]

        def rank(place: WorkerResources) -> tuple[bool, bool]:
            return lost.is_node_suspect and place.node == lost.place.node, name_of(place) != name_of(lost.place)

        places = sorted(candidates(), key=rank)
        # With all of them needed, a place that cannot be measured is tried again only after the restart's delay.
        for place, device in self._host.survey(self._config, places, needed=len(places)):
            if device and self._planner.has_room(device, lost.layers, self._plan.sizes):
                with self._host.places_lock:
                    if place in candidates():
                        self._places[lost.index] = place
                        return place
        return None

    def _reserve(self, places: list[WorkerResources]) -> None:
        """Reserve the places that no group of this pipeline has. Ray restores a bundle when its node comes back."""
        earlier = {name_of(place): reservation for place, reservation in self._reservations.items()}
        new_places = [place for place in places if name_of(place) not in earlier]
        reserved = dict(zip(new_places, self._host.nodes.reserve(new_places), strict=True)) if new_places else {}
        with self._lock:
            self._reservations |= {place: reserved.get(place) or earlier.get(name_of(place)) for place in places}
        self._raise_if_closed()

    def _start(self, index: int, place: WorkerResources) -> RunningStage:
        assert self._plan
        layers = self._plan.stages[index].layers
        config = replace(self._config, stage=self._host.stage_config(layers, self._plan.sizes))
        place = replace(place, reservation=self._reservations.get(place))
        return RunningStage(index, layers, place, self._host.nodes.connect(config, place))

    def _adopt(self, stages: list[RunningStage]) -> None:
        with self._lock:
            self.stages = stages
        self._raise_if_closed()

    def _raise_if_closed(self) -> None:
        if self.is_closed:
            self.close()  # whatever has been added since
            raise WorkerLostError("it was closed")
