"""Calls of many requests, against the real router and a worker that the test plays."""

import asyncio
from types import SimpleNamespace

import pytest

from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.deployments.request_metrics import RequestMetrics
from treadle.daemon.generation.caller import Caller
from treadle.daemon.generation.engine_client import ClientState, EngineClient
from treadle.daemon.generation.request_group import GenerationError
from treadle.daemon.routing.router import QueueFullError, Router, UnavailableError
from treadle.daemon.tenants.key_file import KeyPolicy
from treadle.daemon.tenants.tenant import Tenant
from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.requests import EngineRequest


class ScriptedDeployment:
    """A real `EngineClient` and router, with one worker that the test plays."""

    def __init__(self, slots, max_queue):
        self.now = 0
        self.ledger = Ledger(lambda: self.now)
        self.router = Router(max_queue, 60, ledger=self.ledger)
        self.router.add_worker(0, slots, 1024)
        self.pool = SimpleNamespace(total_slots=slots, submit=self.router.submit, cancel=self.router.cancel)
        self.model = SimpleNamespace(spec=SimpleNamespace(is_encoder=False))
        self.metrics = RequestMetrics()
        self.shared = ClientState()
        self.client = EngineClient(self, self.shared)

    def slot_id(self, worker_id, slot_index):
        return slot_index

    def running(self):
        return sorted(routed.request.id for routed in self.router.slots(0) if routed)

    def end(self, id, reason="eos"):
        self.router.deliver(0, [GenerationEvent(id, (id,), str(id), finish=Finish(reason))])

    def intrude(self, id):
        self.router.submit(EngineRequest(id, (1,), 1), lambda event: None)

    async def call(self, count, tenant=None):
        requests = [EngineRequest(id, (1,), 1) for id in range(count)]
        task = asyncio.create_task(self.client.embed(requests, Caller(tenant or Tenant("", KeyPolicy(), self.ledger))))
        await self.until(lambda: task.done() or self.running())
        return task

    async def until(self, condition):
        for _ in range(10_000):
            await asyncio.sleep(0.001)
            if condition():
                return
        raise AssertionError("it never came about")


def test_many_requests_need_no_queue_leave_a_slot_free_and_come_back_in_order():
    async def scene():
        deployment = ScriptedDeployment(slots=4, max_queue=0)
        call = await deployment.call(20)
        for _ in range(20):
            await deployment.until(deployment.running)
            assert len(deployment.running()) <= 3
            deployment.end(deployment.running()[-1])
        return await call

    assert [(output.index, output.event.text) for output in asyncio.run(scene())] == [(id, str(id)) for id in range(20)]


def test_a_call_that_has_begun_waits_its_turn_when_the_queue_is_full_and_a_new_one_is_refused():
    async def scene():
        deployment = ScriptedDeployment(slots=1, max_queue=1)
        call = await deployment.call(2)
        deployment.intrude(100)
        deployment.end(0)
        deployment.intrude(101)
        with pytest.raises(QueueFullError):
            await (await deployment.call(1))
        for id in (100, 101, 1):
            await deployment.until(lambda id=id: deployment.running() == [id])
            deployment.end(id)
        return await call

    assert [output.event.text for output in asyncio.run(scene())] == ["0", "1"]


def test_one_failure_cancels_the_rest_and_admits_no_more():
    async def scene():
        deployment = ScriptedDeployment(slots=4, max_queue=8)
        call = await deployment.call(20)
        deployment.end(1, "error")
        with pytest.raises(GenerationError):
            await call
        return deployment.router.take_commands()[0]

    commands = asyncio.run(scene())
    assert ([request.id for request in commands.submit], sorted(commands.cancel)) == ([0, 1, 2], [0, 2])


def test_a_call_that_waits_for_its_tenants_tokens_goes_on_with_time_and_ends_with_the_daemon():
    async def scene():
        deployment = ScriptedDeployment(slots=4, max_queue=8)
        tenant = Tenant("t", KeyPolicy(tokens_per_minute=2), deployment.ledger)
        call = await deployment.call(5, tenant)
        assert deployment.running() == [0, 1]  # of one prompt token each
        deployment.end(0)
        deployment.end(1)
        await asyncio.sleep(0.06)
        assert not deployment.running()
        deployment.now = 90  # for the two answers' tokens, and one more
        await deployment.until(lambda: deployment.running() == [2])
        deployment.end(2)
        deployment.shared.shutdown.set()
        deployment.router.fail_all_requests("shutting down")
        with pytest.raises(UnavailableError):
            await call
        return tenant

    account = asyncio.run(scene()).account
    assert (account.reserved_requests, account.requests) == (0, 0)
    assert (account.prompt_tokens, account.generated_tokens) == (3, 3)
