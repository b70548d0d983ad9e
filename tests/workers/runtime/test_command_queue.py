from dataclasses import replace
from queue import SimpleQueue

from tests.support.engines import start_engine
from tests.support.models import write_tiny_model
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.runtime.command_queue import CommandQueue


def test_a_request_that_comes_back_while_its_old_grammar_waits_goes_on_from_its_newer_tokens(tmp_path):
    engine, jobs = start_engine(write_tiny_model(tmp_path / "m.gguf")), SimpleQueue()
    intake, request = CommandQueue(engine, jobs), EngineRequest(1, (9,), 5, grammar="start: /a+/")
    intake.obey(CommandFrame((request,)).pack())
    stale = jobs.get()
    intake.obey(CommandFrame(cancel=(1,)).pack())
    intake.obey(CommandFrame((replace(request, resume_tokens=(3 + ord("a"),) * 2),)).pack())
    assert stale(intake) == jobs.get()(intake) == []
    assert engine.generations[1].tokens_left == 3
