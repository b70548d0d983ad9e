"""Machines as network namespaces on one bridge, with no route out. Ray's nodes may run nowhere else."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.server import TREADLE, eventually

# When the first process of a pid namespace ends, so does every other.
SEALED = ("unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
TEMP = Path("/mnt")  # a private disk, with a path that is short enough for Ray's sockets
ETH_P_ALL = 3


def run_sealed(module, *arguments, wrapper=()):
    """Run a module in namespaces of its own, where loopback is the only interface."""
    command = [*wrapper, *SEALED, sys.executable, "-m", module, *arguments]
    done = subprocess.run(list(map(str, command)), cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def main_sealed(module, measure):
    """Run a benchmark's `measure(folder)` in namespaces of its own, with the same command line. Return its status."""
    if folder := os.environ.get("SEALED_FOLDER"):
        return measure(Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        command = [*SEALED, sys.executable, "-m", module, *sys.argv[1:]]
        return subprocess.call(command, env=os.environ | {"SEALED_FOLDER": folder})


def ip(words, prefix=()):
    return subprocess.check_output([*prefix, "ip", *words.split()], text=True)


def enlarge_pipes(processes):
    for path in (path for process in processes for path in Path(f"/proc/{process.pid}/fd").iterdir()):
        if path.is_fifo():
            pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
            os.close(pipe)


class Machine:
    """Number 1 is this process's own namespace, and has the bridge. The others hang on it."""

    def __init__(self, number, folder):
        self.ip, self.home, self._port = f"10.77.0.{number}", folder / f"m{number}", f"port{number}"
        self.home.mkdir()
        self.variables = {"XDG_STATE_HOME": self.home / "state", "TREADLE_CACHE": self.home / "cache"}
        self.variables["TMPDIR"] = TEMP
        self.token_file = self.home / "state/treadle/cluster/token"
        self.treadle = TREADLE
        if number == 1:
            assert ip("route") == ip("-6 route") == "", "not in a sealed namespace"
            self.pid, self.inside, device = os.getpid(), (), "hub"
            ip("link add name hub address 02:77:00:00:00:01 type bridge")  # or it would change with the ports
            self.mount(TEMP, "1g")
        else:
            self._holder = subprocess.Popen(["unshare", "--net", "--mount", "sleep", "infinity"])
            self.pid, device = self._holder.pid, "wire"
            eventually(lambda: psutil.Process(self.pid).name() == "sleep")
            self.inside = "nsenter", "--net", "--mount", f"--wd={Path.cwd()}", f"--target={self.pid}"
            ip(f"link add name {self._port} type veth peer name wire netns {self.pid}")
            ip(f"link set {self._port} master hub up")
        for words in ("link set lo up", f"address add {self.ip}/24 dev {device}", f"link set {device} up"):
            ip(words, self.inside)

    @property
    def command(self):
        unset = [word for name in os.environ if name.startswith("RAY_") for word in ("-u", name)]
        return (
            *self.inside,
            "env",
            *unset,
            *(f"{name}={value}" for name, value in self.variables.items()),
            *self.treadle,
        )

    def spawn(self, *words, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
        return subprocess.Popen([*self.command, *map(str, words)], text=True, **options)

    def run(self, *words, status=0, **options):
        process = self.spawn(*words, **options)
        output = process.communicate()[0]
        assert process.returncode == status, output
        return output

    def status(self):
        return json.loads(self.spawn("cluster", "status", "--json").communicate()[0])

    def mount(self, folder, size="64m"):
        """An empty disk over the folder, on this machine alone."""
        subprocess.check_call([*self.inside, "mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder])

    def plug(self, is_in):
        """Unplugged, its packets vanish with no word to either end."""
        ip(f"link set {self._port} {'master hub' if is_in else 'nomaster'}")

    @contextmanager
    def delayed(self, milliseconds):
        """Holds each packet to or from this machine back for so long. It needs vde2's programs, and not netem."""
        ip("link add name detour up type bridge")
        for tap, bridge in (("near", "hub"), ("far", "detour")):
            ip(f"tuntap add dev {tap} mode tap")
            ip(f"link set {tap} master {bridge} txqueuelen 10000 up")
        words = f"dpipe vde_plug tap://near = wirefilter -d {milliseconds} = vde_plug tap://far"
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        wire = subprocess.Popen(words.split(), process_group=0, **quiet)
        eventually(lambda: all("state UP" in ip(f"link show {tap}") for tap in ("near", "far")), seconds=10)
        enlarge_pipes(psutil.Process(wire.pid).children())  # They deadlock if a burst fills them in both directions.
        ip(f"link set {self._port} master detour")
        try:
            yield
        finally:
            self.plug(True)
            os.killpg(wire.pid, signal.SIGKILL)
            wire.wait()
            for device in ("near", "far", "detour"):
                ip(f"link delete {device}")

    @contextmanager
    def traffic(self):
        """Records the packets on this machine's link to the bridge, into the bytearray that it yields."""
        packets, is_over = bytearray(), threading.Event()

        def record():
            while not is_over.is_set():
                with suppress(TimeoutError):
                    packets.extend(link.recv(1 << 17))

        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as link:
            link.bind((self._port, ETH_P_ALL))
            link.settimeout(0.1)
            (recorder := threading.Thread(target=record)).start()
            try:
                yield packets
            finally:
                is_over.set()
                recorder.join()

    def ports(self):
        lines = subprocess.check_output([*self.inside, "ss", "-Hltun"], text=True).splitlines()
        return {int(line.split()[4].rpartition(":")[2]) for line in lines}

    def processes(self, name=""):
        found, network = [], Path(f"/proc/{self.pid}/ns/net").readlink()
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                is_here = Path(f"/proc/{process.pid}/ns/net").readlink() == network and process.pid not in (1, self.pid)
                if is_here and name in " ".join(process.cmdline()[:1]):
                    found.append(process)
        return found


def start_cluster(machines, head_has_workers=True):
    """Make the first machine the head, and have the others join it in order."""
    head, *others = machines
    head.run("cluster", "start", *([] if head_has_workers else ["--no-workers"]))
    for machine in others:
        machine.run("cluster", "join", f"{head.ip}:6379", "--token-file", head.token_file)
