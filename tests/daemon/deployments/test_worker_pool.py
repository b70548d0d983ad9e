"""The worker pool over scripted workers, for the faults that a real one cannot be made to show."""

import asyncio
import queue
import time
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import pairwise

import pytest

from treadle.daemon.cluster.interface import WorkerResources
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.routing.autoscaler import Autoscaler
from treadle.daemon.routing.failover import HealthTimeouts
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.models.vision.options import VisionOptions
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.frames import CommandFrame, ReportFrame
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.status import GpuLayout, WorkerStatus

CONFIG = WorkerConfig("unused")
READY = WorkerStatus("ready", slots=4, total_pages=4, request_tokens=64)
FAILED = WorkerStatus("failed", error="out of memory")
LONG_TIMEOUTS = HealthTimeouts(
    tick_seconds=0.01,
    node_poll_ticks=1,
    failover_ticks=10**6,
    lost_ticks=10**6,
    loading_ticks=10**6,
    first_backoff_seconds=0.02,
)


class ScriptedConnection:
    def __init__(self, status):
        self.started_at = time.monotonic()
        self.commands, self.reports, self.closed = [], queue.Queue(), False
        self.report(status)

    def report(self, status, *events):
        self.reports.put(ReportFrame(status, events).pack())

    def send(self, frame):
        self.commands.append(CommandFrame.unpack(frame))

    def frames(self):
        return iter(self.reports.get, None)

    def close(self):
        self.closed = True


class ScriptedCluster:
    """Each new worker reports the next status, and the last one repeats."""

    def __init__(self, *statuses, nodes="a", connection_class=ScriptedConnection):
        self.connection_class = connection_class
        self.statuses, self.connections, self.configs = statuses, [], []
        self.starts, self.nodes, self.at = Counter(), nodes, {}

    def allocatable(self, wanted):
        self.wanted = wanted
        return [WorkerResources(node, index) for index, node in enumerate(self.nodes) if node != " "]

    def connect(self, config, resources):
        status = self.statuses[min(self.starts[resources] + resources.index, len(self.statuses) - 1)]
        connection = self.at[resources.index] = self.connection_class(status)
        self.starts[resources] += 1
        self.connections.append(connection)
        self.configs.append(config)
        return connection


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@asynccontextmanager
async def running(cluster, timeouts=LONG_TIMEOUTS, autoscaler=None, max_queue=4, config=CONFIG):
    pool = WorkerPool(cluster, config, autoscaler, max_queue=max_queue, timeouts=timeouts)
    task = asyncio.create_task(pool.run())
    try:
        await until(lambda: pool.has_started)
        yield pool
    finally:
        task.cancel()
        for connection in cluster.connections:
            connection.reports.put(None)


async def test_commands_of_one_loop_turn_travel_in_one_frame():
    cluster = ScriptedCluster(READY)
    async with running(cluster) as pool:
        requests = tuple(EngineRequest(id, (1,), 5) for id in range(3))
        for request in requests:
            pool.submit(request, lambda event: None)
        pool.cancel(1)
        await until(lambda: cluster.connections[0].commands)
        assert cluster.connections[0].commands == [CommandFrame(requests, (1,))]


async def test_a_worker_that_fails_before_the_daemon_is_ready_ends_the_start():
    with pytest.raises(TreadleError, match="out of memory"):
        await WorkerPool(ScriptedCluster(FAILED), CONFIG, None, max_queue=4).run()


async def test_a_silent_worker_is_replaced_and_what_it_says_later_is_not_heard():
    cluster, events = ScriptedCluster(READY), []
    async with running(cluster, HealthTimeouts(tick_seconds=0.01, lost_ticks=30, loading_ticks=10**6)) as pool:
        pool.submit(EngineRequest(7, (1,), 5), events.append)
        cluster.connections[0].report(READY, GenerationEvent(7, (3,), "a"))
        await until(
            lambda: cluster.connections[0].closed and cluster.connections[1:] and cluster.connections[1].commands
        )
        assert cluster.connections[1].commands[0].submit[0].resume_tokens == (3,)
        cluster.connections[0].report(READY, GenerationEvent(7, (4,), "stale"))
        await until(cluster.connections[0].reports.empty)
        cluster.connections[1].report(READY, GenerationEvent(7, (4,), "b"))
        await until(lambda: len(events) > 1)
        assert [event.text for event in events] == ["a", "b"]


async def test_replacements_that_keep_failing_come_ever_more_slowly():
    cluster = ScriptedCluster(READY, FAILED)
    async with running(cluster):
        cluster.connections[0].report(FAILED)
        await until(lambda: len(cluster.connections) == 6)
        gaps = [later.started_at - earlier.started_at for earlier, later in pairwise(cluster.connections[1:6])]
        assert all(gap >= least for gap, least in zip(gaps, [0.02, 0.04, 0.08, 0.16], strict=True))


async def test_requests_end_with_an_error_if_no_worker_returns_in_time():
    cluster, events = ScriptedCluster(READY, FAILED), []
    async with running(cluster, HealthTimeouts(tick_seconds=0.01, lost_ticks=10**6, outage_seconds=0.1)) as pool:
        pool.submit(EngineRequest(7, (1,), 5), events.append)
        cluster.connections[0].report(FAILED)
        await until(lambda: events)
        assert [event.finish.reason for event in events] == ["error"]
        assert "no worker" in events[0].finish.detail


async def test_clients_are_promised_the_least_context_and_pool_and_replacements_are_held_to_it(caplog):
    large = WorkerStatus("ready", slots=64, total_pages=900, request_tokens=8192)
    small = WorkerStatus("ready", slots=16, total_pages=100, request_tokens=1600, warning="it stepped down")
    cluster = ScriptedCluster(large, small, nodes="ab")
    async with running(cluster) as pool:
        assert (pool.total_slots, pool.config.pool_tokens, pool.config.request_tokens) == (80, 1600, 1600)
        assert [len(pool.router.slots(worker)) for worker in range(2)] == [64, 16]
        assert "worker 1: it stepped down" in caplog.text
        cluster.at[0].report(FAILED)
        await until(lambda: cluster.configs[2:])
        assert cluster.configs[2] == WorkerConfig("unused", request_tokens=1600, is_context_settled=True)


@pytest.mark.parametrize("other_sees", [True, False])
async def test_a_model_sees_only_if_every_first_worker_does_and_then_replacements_must(other_sees):
    cluster = ScriptedCluster(replace(READY, takes_images=True), replace(READY, takes_images=other_sees), nodes="ab")
    async with running(cluster, config=replace(CONFIG, vision=VisionOptions("mmproj", is_optional=True))) as pool:
        assert pool.takes_images == other_sees
        cluster.at[0].report(FAILED)
        await until(lambda: cluster.configs[2:])
        assert cluster.configs[2].vision == VisionOptions("mmproj", is_optional=not other_sees)


async def test_a_replacement_is_given_its_predecessors_gpu_layout_unless_the_operator_asked_for_it():
    layout = GpuLayout((3, 1), (0,))
    cluster = ScriptedCluster(replace(READY, gpu_layout=layout))
    async with running(cluster) as pool:
        cluster.at[0].report(FAILED)
        await until(lambda: cluster.configs[1:] and pool.workers[0].state == "ready")
        await pool.reach_goal(pool.workers[0], "replace")
        assert [config.earlier_layout for config in cluster.configs] == [None, layout, None]


async def test_a_node_that_cannot_start_a_worker_is_named_and_the_others_serve(caplog):
    async with running(ScriptedCluster(READY, FAILED, nodes="ab")) as pool:
        assert pool.submit(EngineRequest(0, (1,), 5), print).lease == (0, 0)
        assert "worker 1 on b is lost" in caplog.text
    with pytest.raises(TreadleError, match="worker 1 did not start: out of memory"):
        await WorkerPool(ScriptedCluster(READY, FAILED, nodes="aa"), CONFIG, None, max_queue=4).run()


async def test_another_node_is_tried_for_a_worker_that_the_best_cannot_start():
    cluster = ScriptedCluster(READY, nodes="ab")
    cluster.connect = lambda config, resources, real=cluster.connect: (
        real(config, resources) if resources.index else 1 / 0
    )
    async with running(cluster, autoscaler=Autoscaler(1, 1)) as pool:
        await until(lambda: [(worker.resources.node, worker.state) for worker in pool.workers] == [("b", "ready")])


async def test_workers_follow_the_nodes():
    cluster = ScriptedCluster(READY)
    async with running(cluster) as pool:
        routed = pool.submit(EngineRequest(7, (1,), 5), print)
        cluster.nodes = "ab"
        await until(lambda: pool.total_slots == 8)
        cluster.nodes = " b"
        await until(lambda: cluster.at[1].commands and cluster.at[0].closed and len(pool.workers) == 1)
        assert (routed.lease, routed.failover.strikes, pool.workers[0].resources.node) == ((1, 0), 0, "b")


async def test_a_silent_workers_requests_move_to_one_of_its_kind_long_before_it_is_given_up():
    cluster, events = ScriptedCluster(READY, nodes="aa"), []
    async with running(cluster, replace(LONG_TIMEOUTS, failover_ticks=20)) as pool:
        pool.submit(EngineRequest(7, (1,), 5), events.append)
        await until(lambda: cluster.at[1].commands and len(cluster.at[0].commands) == 2)
        assert ([worker.state for worker in pool.workers], cluster.at[0].commands[1].cancel) == (
            ["silent", "ready"],
            (7,),
        )
        cluster.at[0].report(READY, GenerationEvent(7, (3,), "stale", finish=Finish("cancelled")))
        cluster.at[1].report(READY, GenerationEvent(7, (3,), "a", finish=Finish("length")))
        await until(lambda: events and pool.workers[0].state == "ready")
        assert ([event.text for event in events], len(cluster.connections)) == (["a"], 2)
        assert pool.submit(EngineRequest(8, (1,), 5), print).lease == (0, 0)


async def test_a_drained_worker_finishes_what_it_has_and_stays_away_until_it_is_wanted():
    cluster = ScriptedCluster(READY, nodes="aa")
    async with running(cluster) as pool:
        worker, connection = pool.workers[0], cluster.at[0]
        pool.submit(EngineRequest(7, (1,), 5), print)
        draining = asyncio.create_task(pool.reach_goal(worker, "drain"))
        await until(lambda: worker.state == "draining")
        assert [pool.submit(EngineRequest(id, (1,), 5), print).lease.worker_id for id in (8, 9)] == [1, 1]
        connection.report(READY, GenerationEvent(7, finish=Finish("length")))
        await draining
        await until(lambda: connection.closed)
        assert (worker.state, pool.router.failovers, len(cluster.connections)) == ("drained", 0, 2)
        await pool.reach_goal(worker, "serve")
        assert (worker.state, pool.total_slots) == ("ready", 8)


async def test_the_only_worker_is_replaced_and_what_outlasts_the_deadline_resumes_on_the_next():
    cluster, events = ScriptedCluster(READY), []
    async with running(cluster) as pool:
        pool.submit(EngineRequest(7, (1,), 5), events.append)
        cluster.at[0].report(READY, GenerationEvent(7, (3,), "a"))
        await until(lambda: events)
        await pool.reach_goal(pool.workers[0], "replace", drain_seconds=0.05)
        assert (pool.workers[0].state, len(cluster.connections)) == ("ready", 2)
        await until(lambda: cluster.at[0].commands)
        assert cluster.at[0].commands[0].submit[0].resume_tokens == (3,)


async def test_workers_come_with_a_queue_and_go_when_it_has_gone(monkeypatch):
    monkeypatch.setattr("treadle.daemon.routing.autoscaler.SCALE_UP_SECONDS", 0.02)
    cluster = ScriptedCluster(READY, nodes="a")
    async with running(cluster, autoscaler=Autoscaler(1, 3, scale_down_seconds=0.05)) as pool:
        requests = [pool.submit(EngineRequest(id, (1,), 5), print) for id in range(7)]
        await until(lambda: cluster.wanted == 2)
        cluster.nodes = "abc"
        await until(lambda: not pool.router.queued_requests)
        assert len(pool.workers) == 2
        for routed in requests:
            cluster.at[routed.lease.worker_id].report(
                READY, GenerationEvent(routed.request.id, finish=Finish("length"))
            )
        await until(lambda: cluster.at[1].closed and len(pool.workers) == 1)
        assert not cluster.at[0].closed


async def test_workers_come_when_every_slot_is_busy_and_nobody_may_wait(monkeypatch):
    monkeypatch.setattr("treadle.daemon.routing.autoscaler.SCALE_UP_SECONDS", 0.02)
    async with running(ScriptedCluster(READY, nodes="abc"), autoscaler=Autoscaler(1, 3), max_queue=0) as pool:
        for id in range(4):
            pool.submit(EngineRequest(id, (1,), 5), print)
        await until(lambda: pool.total_slots == 8)
        assert pool.router.missing_slots == 0


async def test_a_long_prompt_outlives_any_number_of_replacements():
    cluster, events = ScriptedCluster(READY), []
    async with running(cluster) as pool:
        routed = pool.submit(EngineRequest(7, (1,), 5), events.append)
        for _ in range(12):
            await pool.reach_goal(pool.workers[0], "replace", drain_seconds=0)
        assert (events, routed.failover.moves) == ([], 12)


async def test_a_drained_worker_does_not_keep_more_from_coming(monkeypatch):
    monkeypatch.setattr("treadle.daemon.routing.autoscaler.SCALE_UP_SECONDS", 0.02)
    async with running(ScriptedCluster(READY, nodes="abc"), autoscaler=Autoscaler(2, 3)) as pool:
        await pool.reach_goal(pool.workers[0], "drain")
        for id in range(6):
            pool.submit(EngineRequest(id, (1,), 5), print)
        await until(lambda: not pool.router.queued_requests)
        assert [worker.state for worker in pool.workers] == ["drained", "ready", "ready"]


async def test_the_slots_that_a_call_may_count_on_outlast_a_worker():
    async with running(ScriptedCluster(READY, nodes="aa")) as pool:
        await pool.reach_goal(pool.workers[0], "drain")
        assert (pool.total_slots, pool.peak_slots) == (4, 8)


class FreezableConnection(ScriptedConnection):
    """Sends heartbeats until it is given request 7, and none while it is frozen."""

    is_frozen = False

    def send(self, frame):
        super().send(frame)
        self.is_frozen |= any(request.id == 7 for request in self.commands[-1].submit)

    def frames(self):
        while not self.closed:
            if not self.is_frozen:
                yield ReportFrame(READY).pack() if self.reports.empty() else self.reports.get() or b""
            time.sleep(0.005)


def freezable_cluster(nodes):
    return ScriptedCluster(READY, nodes=nodes, connection_class=FreezableConnection)


@pytest.mark.parametrize("nodes", ["a", "aaaa"])
async def test_a_request_that_freezes_its_workers_takes_two_and_fails(nodes):
    cluster, events = freezable_cluster(nodes), []
    async with running(cluster, replace(LONG_TIMEOUTS, failover_ticks=10, lost_ticks=30)) as pool:
        pool.submit(EngineRequest(7, (1,), 5), events.append)
        await until(lambda: events)
    assert events[0].finish.detail == "2 workers died while serving this request: it stopped sending heartbeats"
    assert sum(connection.is_frozen for connection in cluster.connections) == 2


async def test_a_request_outlives_two_workers_that_were_only_slow():
    cluster, events = freezable_cluster("aaa"), []
    async with running(cluster, replace(LONG_TIMEOUTS, failover_ticks=10)) as pool:
        routed = pool.submit(EngineRequest(7, (1,), 5), events.append)
        await until(lambda: routed.failover.moves and routed.lease)
        await until(lambda: pool.workers[routed.lease.worker_id].state == "silent")
        second = cluster.at[routed.lease.worker_id]
        second.report(READY, GenerationEvent(7, (3,), "a", finish=Finish("length")))
        second.is_frozen = False
        await until(lambda: events)
    assert [(event.text, event.finish.reason) for event in events] == [("a", "length")]


@pytest.mark.parametrize(("steps", "ending"), [((5, 6), "length"), ((5, 5), "error")], ids=["passed over", "arriving"])
async def test_two_deaths_are_not_held_against_a_request_that_was_waiting_for_its_first_step(steps, ending):
    cluster, events = ScriptedCluster(READY), []
    async with running(cluster) as pool:
        routed = pool.submit(EngineRequest(7, (1,), 5), events.append)
        for deaths in (1, 2):
            await until(lambda: routed.lease)
            for step in steps:
                cluster.at[0].report(replace(READY, steps=step, unstarted_requests=(7,)))
            cluster.at[0].reports.put(b"the end of a killed process")
            await until(lambda deaths=deaths: routed.failover.moves == deaths)
        await until(lambda: events or routed.lease)
        cluster.at[0].report(READY, GenerationEvent(7, finish=Finish("length")))
        await until(lambda: events)
    assert [event.finish.reason for event in events] == [ending]
