"""Keeps this machine's Ray node in its cluster, starting it again whenever it has fallen out, until told to stop."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

import psutil

from treadle.daemon.cluster.children import ChildProcesses
from treadle.daemon.cluster.errors import one_line
from treadle.daemon.cluster.nodes import ray_node
from treadle.daemon.cluster.nodes.cluster_token import ClusterToken
from treadle.daemon.cluster.nodes.ray_node import READY_LINE, NodeConfig, is_readable
from treadle.daemon.cluster.nodes.records import NodeRecord, process_start_id
from treadle.daemon.cluster.nodes.state_files import state_folder
from treadle.daemon.cluster.temp_folder import explain_ray_failure, make_temp_folder, restore_temp_folder
from treadle.daemon.system.systemd import notify_ready
from treadle.workers.files.private_files import make_private_folder
from treadle.workers.protocol.errors import TreadleError

START_SECONDS = 90
RETRY_SECONDS = 2
STOP_SECONDS = 20  # for the supervisor to end, after each signal
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _StopSignalled(BaseException):
    """Raised by the handler of `STOP_SIGNALS`, to unwind the supervisor."""


def supervise(config: NodeConfig, token: ClusterToken, on_first_up: Callable[[], None]) -> None:
    """Supervise the node in this process, until a signal stops it. Raises `TreadleError` only if it never was up."""
    with _supervisor_lock(), suppress(_StopSignalled):
        children = ChildProcesses()
        config = replace(config, temp_folder=make_temp_folder())
        record = NodeRecord(
            role="head" if config.is_head else "node",
            address=config.address,
            node_ip=config.node_ip,
            ray_folder=config.temp_folder,
            pid=os.getpid(),
            birth=process_start_id(os.getpid()) or "",
        )

        def on_up() -> None:
            token.save()  # only now that the cluster has accepted it
            on_first_up()
            notify_ready()

        try:
            for number in STOP_SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, _handle_stop_signal)
            record.save()
            _restart_forever(config, token, children, on_up)
        finally:
            children.kill()
            shutil.rmtree(config.temp_folder, ignore_errors=True)
            record.remove()


def supervise_in_background(config: NodeConfig, token: ClusterToken) -> None:
    """Fork a supervisor that outlives this process, and return once its node is up."""
    make_private_folder(state_folder())
    read_end, write_end = os.pipe()
    child_pid = os.fork()
    if child_pid == 0:
        os.close(read_end)
        _supervise_detached(config, token, write_end)
    os.close(write_end)
    try:
        with os.fdopen(read_end) as pipe:
            line = pipe.readline()
    except KeyboardInterrupt:
        os.kill(child_pid, signal.SIGTERM)
        raise
    if line != READY_LINE:
        raise TreadleError(line.strip() or "the node was stopped while it was starting")


def stop(pid: int, start_id: str) -> None:
    """End the supervisor with this `process_start_id`, and wait. If it has to be killed, its node ends by itself."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process_start_id(pid) == start_id:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        deadline = time.monotonic() + STOP_SECONDS
        while process_start_id(pid) == start_id and time.monotonic() < deadline:
            time.sleep(0.05)


def stop_unrecorded() -> int | None:
    """End a supervisor that node.json does not lead to. Returns its pid, or None if there is none on this machine.

    A supervisor is recognised by its command line, and by having the state folder's lock file open.
    """
    if not is_state_folder_locked():
        return None
    lock_path = str(_lock_path().resolve())
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            start_id = process_start_id(process.pid)
            words = set(process.cmdline())
            is_node_command = "cluster" in words and not words.isdisjoint({"start", "join"})
            if start_id and is_node_command and any(file.path == lock_path for file in process.open_files()):
                stop(process.pid, start_id)
                return process.pid
    return None


def is_state_folder_locked() -> bool:
    """Whether a supervisor is using the state folder, here or on a machine that shares it."""
    try:
        with _lock_path().open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def _supervise_detached(config: NodeConfig, token: ClusterToken, parent_pipe: int) -> NoReturn:
    """Supervise from a session of our own, with node.log for output. The pipe gets `READY_LINE` or an error."""
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log_descriptor = os.open(state_folder() / "node.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(log_descriptor, 1)
        os.dup2(log_descriptor, 2)

        def on_first_up() -> None:
            _log(f"the node is up, in the cluster of {config.address}")
            os.write(parent_pipe, READY_LINE.encode())

        supervise(config, token, on_first_up)
    except Exception as error:
        cause = one_line(error) or type(error).__name__
        os.write(parent_pipe, f"{cause}\n".encode(errors="replace"))
    finally:
        os._exit(0)


def _restart_forever(
    config: NodeConfig, token: ClusterToken, children: ChildProcesses, on_first_up: Callable[[], None]
) -> NoReturn:
    cause = _run_node(config, token, on_first_up, must_start=True)
    logged_cause = ""
    while True:
        children.kill()
        if cause != logged_cause:
            _log(f"{cause}. The node will be started again every few seconds")
            logged_cause = cause
        time.sleep(RETRY_SECONDS)
        try:
            restore_temp_folder(config.temp_folder)
            cause = _run_node(config, token, lambda: _log("the node is back in the cluster"))
        except OSError as error:  # A shortage of memory or processes may have ended the node, and may pass.
            cause = f"the node's process could not be started ({error.strerror})"


def _run_node(config: NodeConfig, token: ClusterToken, on_up: Callable[[], None], must_start: bool = False) -> str:
    """Run one ray_node.py process, and return why it ended. With `must_start`, raise if the node never was up."""
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", ray_node.__name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"RAY_AUTH_TOKEN": token.secret},
        process_group=0,  # so that a terminal's Ctrl-C reaches only the supervisor
        text=True,
    )
    assert child.stdin
    assert child.stdout
    was_up = False
    try:
        print(json.dumps(asdict(config)), file=child.stdin, flush=True)
        if is_readable(child.stdout, START_SECONDS):
            line = child.stdout.readline()
        else:
            line = f"Ray did not start in {START_SECONDS} seconds"
        if line == READY_LINE:
            was_up = True
            on_up()
            line = child.stdout.readline()
    finally:
        with suppress(OSError, subprocess.TimeoutExpired):
            child.stdin.close()  # This tells it to leave the cluster.
            child.wait(ray_node.LEAVE_SECONDS + 3 if was_up else 0)
    cause = explain_ray_failure(line.strip() or "the node's process died", config.temp_folder)
    if must_start and not was_up:
        raise TreadleError(cause)
    return cause


@contextmanager
def _supervisor_lock() -> Iterator[None]:
    """Hold the lock that lets only one supervisor use the state folder, or raise `TreadleError`."""
    make_private_folder(state_folder())
    with _lock_path().open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if NodeRecord.load_if_running():
                raise TreadleError(
                    "this machine already runs a node: see `treadle cluster status`, or `stop` it"
                ) from None
            raise TreadleError(
                f"another node is using {state_folder()}: if machines share it, give each its own XDG_STATE_HOME"
            ) from None
        yield


def _lock_path() -> Path:
    return state_folder() / "lock"


def _handle_stop_signal(received_number: int, _frame: object) -> NoReturn:
    for number in STOP_SIGNALS:  # so that a second signal cannot interrupt the cleanup
        signal.signal(number, signal.SIG_IGN)
    _log(f"received {signal.Signals(received_number).name}: stopping the node")
    raise _StopSignalled


def _log(message: str) -> None:
    with suppress(OSError):  # The node matters more than its log, whose disk may be full.
        os.write(2, f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n".encode(errors="replace"))
