"""Which of the first stage's frames a pipeline passes on to its supervisor."""

from types import SimpleNamespace

from treadle.daemon.cluster.pipeline.connection import PipelineConnection
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.frames import ReportFrame
from treadle.workers.protocol.page_store import StoreReply
from treadle.workers.protocol.status import WorkerStatus


def test_a_silent_stage_holds_back_only_the_frames_that_carry_nothing():
    status = WorkerStatus("ready", session=1)
    reply, token = ReportFrame(status, store_replies=(StoreReply(1),)), ReportFrame(status, (GenerationEvent(1, (5,)),))
    first, last = (
        SimpleNamespace(state="ready", status=status, is_late=is_late, loss=None, count_silence=lambda _: None)
        for is_late in (False, True)
    )

    def begin_session():
        for frame in (ReportFrame(status), reply, token, token):
            first.on_frame(frame.pack())
        return 1

    frames = PipelineConnection(
        SimpleNamespace(stages=[first, last], start_stages=list, begin_session=begin_session)
    ).frames()
    assert [ReportFrame.unpack(next(frames)) for _ in range(2)] == [reply, token]
