"""How the loss of a worker is reported."""


class WorkerLostError(Exception):
    """A worker is gone. The message is one line that says how."""


class NodeLostError(WorkerLostError):
    """A worker is gone because its node stopped or cannot be reached. No request is to blame."""


def one_line(error: BaseException) -> str:
    """An error's message on one line. Ray's messages often have many lines."""
    return " ".join(str(error).split())
