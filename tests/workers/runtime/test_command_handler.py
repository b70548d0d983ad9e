from dataclasses import replace
from queue import SimpleQueue

from tests.support.engines import start_engine
from tests.support.models import write_tiny_model
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.runtime.command_handler import CommandHandler


def test_a_request_that_comes_back_while_its_old_grammar_waits_goes_on_from_its_newer_tokens(tmp_path):
    engine, jobs = start_engine(write_tiny_model(tmp_path / "m.gguf")), SimpleQueue()
    handler, request = CommandHandler(engine, jobs), EngineRequest(1, (9,), 5, grammar="start: /a+/")
    handler.handle(CommandFrame((request,)))
    stale = jobs.get()
    handler.handle(CommandFrame(cancel=(1,)))
    handler.handle(CommandFrame((replace(request, resume_tokens=(3 + ord("a"),) * 2),)))
    assert stale() == jobs.get()() == []
    assert engine.requests[1].tokens_left == 3
