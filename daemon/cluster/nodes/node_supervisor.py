"""Keeps this machine's Ray node in its cluster, starting it again whenever it has fallen out, until told to stop."""

import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import NoReturn

from treadle.daemon.cluster.children import Children
from treadle.daemon.cluster.isolation import make_folder, one_line
from treadle.daemon.cluster.nodes import ray_node
from treadle.daemon.cluster.nodes.ray_node import NodeConfig
from treadle.daemon.cluster.nodes.records import Record, Token, birth_of, state_folder
from treadle.workers.protocol.errors import TreadleError

START_SECONDS = 90
RETRY_SECONDS = 2
STOP_SECONDS = 20
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Stopped(BaseException):
    pass


def keep(wishes: NodeConfig, token: Token, announce: Callable[[], None]) -> None:
    """Returns once a signal has stopped it. Raises `TreadleError` only if the node never was up."""
    with _only_keeper(), suppress(_Stopped):
        children, wishes = Children(), replace(wishes, folder=make_folder())
        role, pid = "head" if wishes.is_head else "node", os.getpid()
        record = Record(role, wishes.address, wishes.node_ip, wishes.folder, pid, birth_of(pid) or "")

        def welcome() -> None:
            token.save()
            announce()

        try:
            for number in SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, _stop)
            record.save()
            _keep_alive(wishes, token, children, welcome)
        finally:
            children.kill()
            shutil.rmtree(wishes.folder, ignore_errors=True)
            record.remove()


def keep_in_background(wishes: NodeConfig, token: Token) -> None:
    """Returns once the node is up."""
    state_folder().mkdir(0o700, parents=True, exist_ok=True)
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        os.close(reading)
        _detach(wishes, token, writing)
    os.close(writing)
    try:
        with os.fdopen(reading) as pipe:
            answer = pipe.readline()
    except KeyboardInterrupt:
        os.kill(pid, signal.SIGTERM)
        raise
    if answer != "\n":
        raise TreadleError(answer.strip() or "the node was stopped while it was starting")


def stop(record: Record) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):  # a node whose keeper is killed ends by itself
        if record.is_alive:
            with suppress(ProcessLookupError):
                os.kill(record.pid, number)
        deadline = time.monotonic() + STOP_SECONDS
        while record.is_alive and time.monotonic() < deadline:
            time.sleep(0.05)


def _detach(wishes: NodeConfig, token: Token, pipe: int) -> NoReturn:
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(state_folder() / "node.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)

        def announce() -> None:
            _say(f"the node is up, in the cluster of {wishes.address}")
            os.write(pipe, b"\n")

        keep(wishes, token, announce)
    except Exception as error:
        os.write(pipe, f"{one_line(error) or type(error).__name__}\n".encode(errors="replace"))
    finally:
        os._exit(0)


def _keep_alive(wishes: NodeConfig, token: Token, children: Children, welcome: Callable[[], None]) -> NoReturn:
    cause = _live(wishes, token, welcome, must_start=True)
    told = ""
    while True:
        children.kill()
        if cause != told:
            _say(f"{cause}. The node will be started again every few seconds")
        time.sleep(RETRY_SECONDS)
        told = cause
        try:
            cause = _live(wishes, token, lambda: _say("the node is back in the cluster"))
        except OSError as error:  # a want of memory or processes, which may be what ended the node, and may pass
            cause = f"the node's process could not be started ({error.strerror})"


def _live(wishes: NodeConfig, token: Token, on_up: Callable[[], None], must_start: bool = False) -> str:
    """Returns why the node ended."""
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", ray_node.__name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"RAY_AUTH_TOKEN": token.secret},
        process_group=0,  # a terminal's Ctrl-C is for us
        text=True,
    )
    assert child.stdin
    assert child.stdout
    is_up = False
    try:
        print(json.dumps(asdict(wishes)), file=child.stdin, flush=True)
        is_heard = select.select([child.stdout], [], [], START_SECONDS)[0]
        answer = child.stdout.readline() if is_heard else f"Ray did not start in {START_SECONDS} seconds"
        if is_up := answer == "\n":
            on_up()
            answer = child.stdout.readline()
    finally:
        with suppress(OSError, subprocess.TimeoutExpired):
            child.stdin.close()
            child.wait(is_up * (ray_node.LEAVING_SECONDS + 3))
    cause = answer.strip() or "the node's process died"
    if must_start and not is_up:
        raise TreadleError(cause)
    return cause


@contextmanager
def _only_keeper() -> Iterator[None]:
    state_folder().mkdir(0o700, parents=True, exist_ok=True)
    with (state_folder() / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if Record.running():
                raise TreadleError(
                    "this machine already runs a node: see `treadle cluster status`, or `stop` it"
                ) from None
            raise TreadleError(
                f"another node is using {state_folder()}: if machines share it, give each its own XDG_STATE_HOME"
            ) from None
        yield


def _stop(*_: object) -> NoReturn:
    for number in SIGNALS:  # so that a second signal cannot interrupt the tidying up
        signal.signal(number, signal.SIG_IGN)
    raise _Stopped


def _say(words: str) -> None:
    with suppress(OSError):  # the node matters more than its log, whose disk may be full
        os.write(2, f"{time.strftime('%Y-%m-%d %H:%M:%S')} {words}\n".encode(errors="replace"))
