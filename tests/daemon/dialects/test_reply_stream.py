"""Tokens that are written as they arrive, over a real socket, from a group whose events the test makes."""

import asyncio
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.deployments.request_metrics import RequestMetrics
from treadle.daemon.dialects.reply_formatter import ReplyFormatter
from treadle.daemon.dialects.reply_stream import send_stream
from treadle.daemon.generation.caller import Caller
from treadle.daemon.generation.request_group import RequestGroup
from treadle.daemon.http.direct_writer import DirectWrites
from treadle.daemon.http.request_context import CONTEXT
from treadle.daemon.routing.router import Router
from treadle.daemon.tenants.key_file import KeyPolicy
from treadle.daemon.tenants.tenant import Tenant
from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.events import Finish, GenerationEvent, TokenLogprobs
from treadle.workers.protocol.requests import EngineRequest


class BareText(ReplyFormatter):
    def whole_reply(self, answers):
        raise NotImplementedError

    def stream_event(self, index, event):
        if "!" in event.text:
            raise InputError("unspeakable")
        return event.text

    def stream_finish(self, answer):
        return f"<{len(answer.event.text)}>"


def streamed(turns, streams=1):
    """What each client reads, if the router gets each of `turns`, a list of frames, in one turn of the event loop."""
    router = Router(0, 60)
    router.add_worker(0, slots=streams, pool_tokens=1024)
    deployment = SimpleNamespace(pool=router, metrics=RequestMetrics(), slot_id=lambda worker, slot: slot)
    server = SimpleNamespace(direct_writes=DirectWrites())

    async def handle(request):
        request[CONTEXT] = SimpleNamespace(server=server)
        caller = Caller(Tenant("", KeyPolicy(), Ledger()))
        requests = [EngineRequest(int(request.query["id"]), (1,), 1000)]
        options = {"max_running": 1, "is_streamed": True, "shutdown": asyncio.Event()}
        with RequestGroup(deployment, caller, requests, **options) as group:
            return await send_stream(request, BareText(), group)

    async def run():
        app = web.Application()
        app.router.add_get("/", handle)
        async with TestClient(TestServer(app)) as client:
            replies = [await client.get("/", params={"id": id}) for id in range(streams)]
            for frames in turns:
                for events in frames:
                    router.deliver(0, events)
                await asyncio.sleep(0.002)
            return [await reply.text() for reply in replies]

    return asyncio.run(run())


def token(text, id=0, **more):
    return GenerationEvent(id, (7,), text, **more)


def test_plain_tokens_and_other_events_keep_their_order_within_a_turn():
    scored = token("c", logprobs=(TokenLogprobs(-1.0, ()),))
    turns = [
        [[token("a")]],
        [[token("b")], [scored], [token("d")]],
        [[token("é")], [token("f", finish=Finish("length"))]],
    ]
    assert streamed(turns) == ["abcdéf<6>"]


def test_a_client_that_reads_late_gets_everything_in_order():
    pieces = [chr(ord("a") + number % 26) * 200_000 for number in range(60)]
    turns = [[[token(piece)]] for piece in pieces] + [[[token("", finish=Finish("length"))]]]
    assert streamed(turns) == ["".join(pieces) + "<12000000>"]


def test_a_formatters_failure_ends_only_its_own_stream():
    turns = [[[token("a"), token("a", 1)]], [[token("!"), token("b", 1)]], [[token("c", 1, finish=Finish("eos"))]]]
    failed, other = streamed(turns, streams=2)
    assert failed.startswith("adata: ") and "unspeakable" in failed
    assert other == "abc<3>"
