"""`treadle cluster`: a Ray cluster for people who have never used Ray."""

import json
import secrets
import shlex
import sys
from ipaddress import IPv4Address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.daemon.cluster.nodes import addresses as network
from treadle.daemon.cluster.nodes.cluster_token import Token, find_token
from treadle.daemon.cluster.nodes.records import Record
from treadle.daemon.cluster.nodes.state_files import state_folder
from treadle.workers.files.private_files import make_private_folder
from treadle.workers.protocol.errors import TreadleError

if TYPE_CHECKING:
    from treadle.daemon.cluster.nodes.ray_node import NodeConfig

SHORTEST_TOKEN = 16
NO_NODE = "This machine runs no node. `treadle cluster start` begins a cluster, and `treadle cluster join` joins one."

NodeIp = Annotated[
    str | None, typer.Option(metavar="IP", help="Where the other nodes reach this machine.", show_default="found")
]
TokenFile = Annotated[str | None, typer.Option(metavar="PATH", help="The cluster's token; - is stdin.")]
NoWorkers = Annotated[bool, typer.Option("--no-workers", help="Offer no CPUs or GPUs: a node only for the daemon.")]
Foreground = Annotated[bool, typer.Option("--foreground", help="Stay until stopped, for systemd or a container.")]


def cluster_commands() -> typer.Typer:
    commands = typer.Typer(name="cluster", help="Make several machines one cluster for `serve --ray-address`.")
    for command in (start, join, status, stop, certify):
        commands.command()(command)
    return commands


def start(
    port: Annotated[
        int, typer.Option(metavar="N", min=1024, max=network.HIGHEST_HEAD_PORT, help="The first of the ports.")
    ] = network.HEAD_PORT,
    node_ip: NodeIp = None,
    token_file: TokenFile = None,
    no_workers: NoWorkers = False,
    foreground: Foreground = False,
) -> None:
    """Begin a cluster, with this machine as its head. Its traffic is encrypted."""
    _check_system()
    path = state_folder() / "token"
    token = find_token(token_file, path) or Token(secrets.token_hex(32), "the new token")
    if len(token.secret) < SHORTEST_TOKEN:
        raise TreadleError(f"{token.source} could be guessed: it needs {SHORTEST_TOKEN} characters or more")
    ip = _checked_ip(node_ip or network.own_ip())
    wishes = _wishes(True, f"{ip}:{port}", ip, token, no_workers)
    words = (
        f"The cluster's head is up at {wishes.address}, with {_offer(wishes.cpus, wishes.gpus)}.\n"
        f"Allow TCP ports {port}-{port + network.LAST_PORT} between its machines, and from nowhere else.\n"
        "To add a machine, run there:\n"
        f"  ssh {ip} cat {shlex.quote(str(path))} | treadle cluster join {wishes.address} --token-file -\n"
        "To serve, run here:\n"
        "  treadle serve --ray-address auto -m MODEL"
    )
    _run(wishes, token, foreground, words)


def join(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The head's, as `start` printed it.")],
    node_ip: NodeIp = None,
    token_file: TokenFile = None,
    no_workers: NoWorkers = False,
    foreground: Foreground = False,
) -> None:
    """Add this machine to a cluster."""
    from treadle.daemon.cluster.nodes.head import reach

    _check_system()
    head = network.read_address(address)
    if head.port > network.HIGHEST_HEAD_PORT:
        raise TreadleError(f"a node's ports follow the head's, which can be at most {network.HIGHEST_HEAD_PORT}")
    if not (token := find_token(token_file, state_folder() / "token")):
        raise TreadleError("give the cluster's token with --token-file: `treadle cluster start` printed where it is")
    wishes = _wishes(False, str(head), _checked_ip(node_ip or reach(head)), token, no_workers)
    words = (
        f"This machine is in the cluster of {head} as {wishes.node_ip}, with {_offer(wishes.cpus, wishes.gpus)}.\n"
        "A daemon that serves there finds it by itself. To begin one, run on any node:\n"
        "  treadle serve --ray-address auto -m MODEL"
    )
    _run(wishes, token, foreground, words)


def status(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show this machine's node and its cluster. The exit status is 0 only if the node is in it."""
    report = _survey(Record.running())
    if as_json:
        print(json.dumps(report, indent=2))
    elif report["state"] == "stopped":
        print(NO_NODE)
    else:
        print(f"This machine is {report['node_ip']}, the {report['role']} is {report['state']}.")
        print(f"  head     {report['address']}\n  token    {report['token_file']}\n  logs     {report['ray_logs']}")
        for node in report["nodes"]:
            print(f"  node     {node['ip']}{' (head)' * node['is_head']}: {_offer(node['cpus'], node['gpus'])}")
        if report["error"]:
            print(f"  problem  {report['error']}")
    raise typer.Exit(report["state"] != "up")


def stop() -> None:
    """End the node that `start` or `join` began on this machine, and nothing else."""
    from treadle.daemon.cluster.nodes import node_supervisor as keeper

    if not (record := Record.running()):
        print(NO_NODE)
        return
    keeper.stop(record)
    if record.role == "head":
        print("The head has stopped. The other nodes wait for it, until `treadle cluster stop` is run on each.")
    else:
        print(f"This machine has left the cluster. To return: treadle cluster join {record.address}")


def certify(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write ca.crt, node.crt and node.key.")],
    token_file: TokenFile = None,
) -> None:
    """Write this machine's TLS files, for a node that `ray start` is to begin. `start` and `join` need none."""
    from treadle.daemon.cluster.nodes.certificates import CertificateAuthority
    from treadle.daemon.cluster.nodes.tls import FILE_NAMES, write_files

    _check_system()
    if not (token := find_token(token_file, state_folder() / "token")):
        raise TreadleError("give the cluster's token with --token-file")
    issued = CertificateAuthority(token.secret).issue(list(network.interface_ips().values()))
    make_private_folder(folder)
    write_files(issued, [folder / name for name in FILE_NAMES.values()])


def _survey(record: Record | None) -> dict[str, Any]:
    from treadle.daemon.cluster.isolation import prepare
    from treadle.daemon.cluster.nodes.head import Head
    from treadle.daemon.cluster.nodes.tls import secure_ray

    report: dict[str, Any] = {"version": 1, "state": "stopped"}
    if not record:
        return report
    path, nodes, error = state_folder() / "token", [], None
    try:
        token = find_token(str(path))
        assert token
        prepare(token.secret)
        nodes = Head(network.read_address(record.address), token.source, secure_ray(token)).nodes()
    except TreadleError as failure:
        error = str(failure) if path.exists() else "the node is still starting"
    return report | {
        "state": "up" if any(node.ip == record.node_ip for node in nodes) else "waiting",
        "error": error,
        "role": record.role,
        "address": record.address,
        "node_ip": record.node_ip,
        "pid": record.pid,
        "token_file": str(path),
        "ray_logs": f"{record.ray_folder}/session_latest/logs",
        "nodes": [{name: getattr(node, name) for name in ("id", "ip", "is_head", "cpus", "gpus")} for node in nodes],
    }


def _check_system() -> None:
    if sys.platform != "linux":
        raise TreadleError("Ray joins machines only on Linux")


def _checked_ip(text: str) -> str:
    try:
        ip = IPv4Address(text)
    except ValueError:
        raise typer.BadParameter(f"{text[:80]!r} is not an IPv4 address", param_hint="--node-ip") from None
    if ip.is_unspecified or not network.is_ours(text):
        raise typer.BadParameter(f"{text} is not an address of this machine", param_hint="--node-ip")
    return text


def _wishes(is_head: bool, address: str, ip: str, token: Token, no_workers: bool) -> "NodeConfig":
    from treadle.daemon.cluster.nodes.ray_node import NodeConfig
    from treadle.daemon.settings.serve import ServeSettings
    from treadle.daemon.system.gpus import find_gpus
    from treadle.daemon.system.machine import inspect_machine

    cpus, gpus = (0, 0) if no_workers else (inspect_machine().cores, find_gpus(ServeSettings()))
    return NodeConfig(is_head, address, ip, cpus, gpus, token.source)


def _run(wishes: "NodeConfig", token: Token, foreground: bool, words: str) -> None:
    from treadle.daemon.cluster.nodes import node_supervisor as keeper

    if foreground:
        keeper.keep(wishes, token, lambda: print(words, flush=True))
    else:
        keeper.keep_in_background(wishes, token)
        print(words)


def _offer(cpus: float, gpus: int) -> str:
    counts = [f"{number:g} {noun}{'s' * (number != 1)}" for number, noun in ((cpus, "core"), (gpus, "GPU")) if number]
    return " and ".join(counts) or "no room for workers"
