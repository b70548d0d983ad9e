"""How operations pass from one stage to the next, in order, whatever carries them."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import Condition
from typing import NamedTuple

from treadle.workers.stages.operations import Operation


class StageMessage(NamedTuple):
    """An operation on its way. Messages may arrive in any order, late, or twice."""

    session: int
    number: int  # from 0 in each session
    operation: Operation


SendMessage = Callable[[StageMessage], None]  # It does not block, and drops a message for a stage that is gone.


@dataclass(frozen=True, slots=True)
class StageSession:
    """The time for which one set of stages works together, with one engine. A stage keeps its weights beyond it."""

    number: int  # which only grows
    send_on: SendMessage | None = None  # to the next stage, or from the last to the first. With None, the stage rests


class SessionEnded(BaseException):
    """Unwinds a stage's thread when its session has ended, past everything that handles failures."""


class StageInbox:
    """Holds the messages that have come to a stage, until its thread takes them. It is safe to share."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._messages: dict[tuple[int, int], Operation] = {}  # by session and number
        self._session = 0
        self._next_number = 0

    def begin(self, session: int) -> None:
        """End the earlier session. The new one's messages may have come already."""
        with self._changed:
            self._session = session
            self._next_number = 0
            self._messages = {key: operation for key, operation in self._messages.items() if key[0] >= session}
            self._changed.notify_all()

    def put(self, message: StageMessage) -> bool:
        """Add a message, and return whether the one after it has overtaken it, and is waiting."""
        with self._changed:
            key = message.session, message.number
            if key >= (self._session, self._next_number):
                self._messages[key] = message.operation
                self._changed.notify_all()
            return (message.session, message.number + 1) in self._messages

    def peek(self, session: int) -> Operation | None:
        """Return the session's next operation if it has come, and leave it there."""
        with self._changed:
            return self._messages.get((session, self._next_number))

    def take(self, session: int) -> Operation:
        """Wait for the session's next operation. Raises `SessionEnded` if there will be none."""
        with self._changed:
            self._changed.wait_for(lambda: self._session != session or (session, self._next_number) in self._messages)
            if self._session != session:
                raise SessionEnded
            self._next_number += 1
            return self._messages.pop((session, self._next_number - 1))


class StageLinks:
    """A stage's two neighbours in one session."""

    def __init__(self, session: int, inbox: StageInbox, send_on: SendMessage) -> None:
        self._session = session
        self._inbox = inbox
        self._send_on = send_on
        self._sent = 0

    def send(self, operation: Operation) -> None:
        self._send_on(StageMessage(self._session, self._sent, operation))
        self._sent += 1

    def peek(self) -> Operation | None:
        return self._inbox.peek(self._session)

    def receive(self) -> Operation:
        return self._inbox.take(self._session)
