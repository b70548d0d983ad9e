"""A batch's output: a result on each line, in OpenAI's format. It is also the record from which a run resumes."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from treadle.daemon.batches.input_file import BatchLine, CustomId
from treadle.daemon.http.error_shapes import ErrorReport, shape_for
from treadle.daemon.http.responses import EncodedJson, dump_json, dump_plain
from treadle.workers.protocol.errors import TreadleError

# A result's id has the format's version, and then the number and the digest of its line.
_ID_PREFIX = "batch_req_v1_"
_ID = re.compile(rf"{_ID_PREFIX}(\d{{1,18}})_([0-9a-f]+)")
_RESULT_START = f'{{"id":"{_ID_PREFIX}'.encode()


class LineReply(NamedTuple):
    """What a route answers to one line."""

    status: int
    body: str  # JSON, on one line

    @classmethod
    def of_error(cls, report: ErrorReport) -> "LineReply":
        return cls(report.status, dump_plain(shape_for("").body(report)))

    @property
    def error(self) -> dict[str, str] | None:
        """The `code` and `message` of a failure."""
        if self.status == 200:
            return None
        match json.loads(self.body):
            case {"error": {"type": str(code), "message": str(message)}}:
                return {"code": code, "message": message}
        return {"code": "server_error", "message": f"the server answered with the status {self.status}"}


class _ResultFields(msgspec.Struct):
    id: str
    custom_id: CustomId | None
    error: object = None


def result_id(line: BatchLine) -> str:
    return f"{_ID_PREFIX}{line.number}_{line.digest}"


class OutputFile:
    """The output, open for appending. `opening_output` makes one."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.results = 0  # those of earlier runs too, once they have been read
        self.errors = 0  # among them
        self._path = path
        self._file = file

    def read_earlier_results(self) -> Iterator[BatchLine]:
        """The lines that the file has results for. A last result that an interruption cut short is removed."""
        if not self._path.is_file():
            return
        with self._path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                if result := _read_result(raw):
                    line, is_error = result
                    self._count(is_error)
                    if not raw.endswith(b"\n"):
                        self._write(b"\n")
                    yield line
                elif not raw.endswith(b"\n") and _RESULT_START.startswith(raw.rstrip(b"\0")[: len(_RESULT_START)]):
                    self._file.truncate(file.tell() - len(raw))  # A loss of power can leave zeros.
                elif raw.strip():
                    raise TreadleError(
                        f"line {number} of {self._path} is not a result of this version of treadle batch, so the file "
                        "is left as it is: give another output file"
                    )

    def append(self, line: BatchLine, reply: LineReply) -> None:
        """Write a result. It is in the file when this returns, whatever then becomes of the process."""
        name = result_id(line)
        response = {"status_code": reply.status, "request_id": name, "body": EncodedJson(reply.body)}
        result = {"id": name, "custom_id": line.custom_id, "response": response, "error": reply.error}
        self._write(f"{dump_json(result)}\n".encode())
        self._count(is_error=reply.status != 200)

    def _count(self, is_error: bool) -> None:
        self.results += 1
        self.errors += is_error

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise TreadleError(f"cannot write to {self._path}: {error.strerror}") from None


def _read_result(raw: bytes) -> tuple[BatchLine, bool] | None:
    """The line that a result is for, and whether it is an error. None if this is no whole result."""
    try:
        fields = msgspec.json.decode(raw, type=_ResultFields)
    except (ValueError, RecursionError):
        return None
    parts = _ID.fullmatch(fields.id)
    return (BatchLine(int(parts[1]), parts[2], fields.custom_id), fields.error is not None) if parts else None


@contextmanager
def opening_output(path: Path) -> Iterator[OutputFile]:
    """Open the output, and keep other runs from it."""
    with path.open("ab", buffering=0) as file:
        is_regular = path.is_file()
        try:
            if is_regular:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TreadleError(f"another treadle batch is writing to {path}") from None
        yield OutputFile(path, file)
        if is_regular:
            os.fsync(file)
