"""When a worker's events make a frame due."""

import pytest

from treadle.workers.protocol.events import Finish, GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.status import WorkerStatus
from treadle.workers.runtime import report_buffer
from treadle.workers.runtime.report_buffer import ReportBuffer

READY = WorkerStatus("ready")


@pytest.fixture
def reports(monkeypatch):
    """With request 0 streamed and request 1 not, and no interval between frames."""
    monkeypatch.setattr(report_buffer, "MAX_FRAME_SECONDS", 0)
    buffer = ReportBuffer(READY)
    buffer.note_requests([EngineRequest(0, (5,), 9), EngineRequest(1, (5,), 9, is_streamed=False)])
    return buffer


def is_due_after(reports, event):
    reports.put(READY, [event])
    return reports._is_due


def test_an_answer_that_is_not_streamed_makes_frames_due_only_at_its_two_ends(reports):
    assert is_due_after(reports, GenerationEvent(1, (6,)))
    reports.take(0)
    assert not is_due_after(reports, GenerationEvent(1, (7,)))
    assert is_due_after(reports, GenerationEvent(1, (8,), finish=Finish("length")))
    assert [event.tokens for event in reports.take(0).events] == [(7, 8)]


def test_its_tokens_go_along_with_a_streams(reports):
    reports.put(READY, [GenerationEvent(0, (6,)), GenerationEvent(1, (6,))])
    reports.take(0)
    reports.put(READY, [GenerationEvent(1, (7,))])
    assert is_due_after(reports, GenerationEvent(0, (8,)))
    assert {event.request_id: event.tokens for event in reports.take(0).events} == {0: (8,), 1: (7,)}
