"""A stage takes its operations in order and once each, however their messages arrive."""

import pytest

from treadle.workers.stages.links import SessionEnded, StageInbox, StageMessage


def test_messages_that_come_early_twice_or_out_of_order_are_taken_in_order():
    inbox = StageInbox()
    for session, number in [(2, 1), (1, 0), (2, 0), (2, 1)]:
        inbox.put(StageMessage(session, number, f"{session}.{number}"))
    inbox.begin(2)
    assert [inbox.take(2), inbox.take(2)] == ["2.0", "2.1"]
    inbox.put(StageMessage(2, 0, "again"))
    inbox.put(StageMessage(1, 2, "stale"))
    assert inbox.peek(2) is None


def test_a_wait_ends_with_its_session():
    inbox = StageInbox()
    inbox.begin(2)
    with pytest.raises(SessionEnded):
        inbox.take(1)
