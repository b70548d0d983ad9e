"""The fleet over scripted workers, for the faults that a real one cannot be made to show."""

import asyncio
import queue
import time
from collections import Counter
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest

from treadle.daemon.cluster.fleet import Fleet, Patience
from treadle.workers.config import WorkerConfig
from treadle.workers.errors import TreadleError
from treadle.workers.protocol import Commands, Event, Report, Request, Status

CONFIG = WorkerConfig("unused")
READY = Status("ready", slots=4, total_pages=4, request_tokens=64)
FAILED = Status("failed", error="out of memory")
PATIENT = Patience(beat_seconds=0.01, silent_beats=10**6, loading_beats=10**6, first_delay_seconds=0.02)


class ScriptedLink:
    node = "nowhere"

    def __init__(self, status):
        self.born = time.monotonic()
        self.commands, self.reports, self.closed = [], queue.Queue(), False
        self.say(status)

    def say(self, status, *events):
        self.reports.put(Report(status, events).pack())

    def send(self, frame):
        self.commands.append(Commands.unpack(frame))

    def frames(self):
        return iter(self.reports.get, None)

    def close(self):
        self.closed = True


class ScriptedCluster:
    """Each new worker reports the next status, and the last one repeats."""

    def __init__(self, *statuses):
        self.statuses, self.links, self.configs = statuses, [], []
        self.lives = Counter()

    async def start(self):
        pass

    def connect(self, config, worker_id):
        link = ScriptedLink(self.statuses[min(self.lives[worker_id] + worker_id, len(self.statuses) - 1)])
        self.lives[worker_id] += 1
        self.links.append(link)
        self.configs.append(config)
        return link

    async def watch(self):
        await asyncio.Future()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@asynccontextmanager
async def running(cluster, patience=PATIENT, workers=1):
    fleet = Fleet(cluster, CONFIG, workers, max_queue=4, patience=patience)
    task = asyncio.create_task(fleet.run())
    try:
        await until(lambda: fleet.started)
        yield fleet
    finally:
        task.cancel()
        for link in cluster.links:
            link.reports.put(None)


async def test_commands_of_one_loop_turn_travel_in_one_frame():
    cluster = ScriptedCluster(READY)
    async with running(cluster) as fleet:
        requests = tuple(Request(id, (1,), 5) for id in range(3))
        for request in requests:
            fleet.submit(request, lambda event: None)
        fleet.cancel(1)
        await until(lambda: cluster.links[0].commands)
        assert cluster.links[0].commands == [Commands(requests, (1,))]


async def test_a_worker_that_fails_before_the_daemon_is_ready_ends_the_start():
    with pytest.raises(TreadleError, match="out of memory"):
        await Fleet(ScriptedCluster(FAILED), CONFIG, workers=1, max_queue=4).run()


async def test_a_silent_worker_is_replaced_and_what_it_says_later_is_not_heard():
    cluster, events = ScriptedCluster(READY), []
    async with running(cluster, Patience(beat_seconds=0.01, silent_beats=30, loading_beats=10**6)) as fleet:
        fleet.submit(Request(7, (1,), 5), events.append)
        cluster.links[0].say(READY, Event(7, (3,), "a"))
        await until(lambda: cluster.links[0].closed and cluster.links[1:] and cluster.links[1].commands)
        assert cluster.links[1].commands[0].submit[0].resume == (3,)
        cluster.links[0].say(READY, Event(7, (4,), "stale"))
        await until(cluster.links[0].reports.empty)
        cluster.links[1].say(READY, Event(7, (4,), "b"))
        await until(lambda: len(events) > 1)
        assert [event.text for event in events] == ["a", "b"]


async def test_replacements_that_keep_failing_come_ever_more_slowly():
    cluster = ScriptedCluster(READY, FAILED)
    async with running(cluster):
        cluster.links[0].say(FAILED)
        await until(lambda: len(cluster.links) == 6)
        gaps = [later.born - earlier.born for earlier, later in pairwise(cluster.links[1:6])]
        assert all(gap >= least for gap, least in zip(gaps, [0.02, 0.04, 0.08, 0.16], strict=True))


async def test_requests_end_with_an_error_if_no_worker_returns_in_time():
    cluster, events = ScriptedCluster(READY, FAILED), []
    async with running(cluster, Patience(beat_seconds=0.01, silent_beats=10**6, outage_seconds=0.1)) as fleet:
        fleet.submit(Request(7, (1,), 5), events.append)
        cluster.links[0].say(FAILED)
        await until(lambda: events)
        assert [event.ending.reason for event in events] == ["error"]
        assert "no worker" in events[0].ending.detail


async def test_the_door_is_told_what_the_smallest_worker_has_and_replacements_are_held_to_it(caplog):
    large = Status("ready", slots=64, total_pages=900, request_tokens=8192)
    small = Status("ready", slots=16, total_pages=100, request_tokens=1600, warning="it stepped down")
    cluster = ScriptedCluster(large, small)
    async with running(cluster, workers=2) as fleet:
        assert (fleet.config.slots, fleet.config.pool_tokens, fleet.config.request_tokens) == (16, 1600, 1600)
        assert [len(fleet.router.slots(worker)) for worker in range(2)] == [16, 16]
        assert "worker 1: it stepped down" in caplog.text
        cluster.links[0].say(FAILED)
        await until(lambda: cluster.configs[2:])
        assert cluster.configs[2] == WorkerConfig("unused", slots=16, request_tokens=1600)
