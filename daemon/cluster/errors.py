"""How the loss of a worker is reported."""


class WorkerLostError(Exception):
    """A worker is gone. The message is one line that says how."""


class NodeLostError(WorkerLostError):
    """A worker went with its node, or with the network to it. No request is to blame for that."""


def one_line(error: BaseException) -> str:
    """An error's message on one line. Ray's run over many."""
    return " ".join(str(error).split())
