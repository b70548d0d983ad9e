"""`treadle cluster`: a Ray cluster for people who have never used Ray."""

import json
import secrets
import shlex
import sys
from ipaddress import IPv4Address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.daemon.cluster.nodes import addresses
from treadle.daemon.cluster.nodes.cluster_token import ClusterToken, find_token
from treadle.daemon.cluster.nodes.records import DamagedRecordError, NodeRecord
from treadle.daemon.cluster.nodes.state_files import state_folder
from treadle.workers.files.private_files import make_private_folder
from treadle.workers.protocol.errors import TreadleError

if TYPE_CHECKING:
    from treadle.daemon.cluster.nodes.ray_node import NodeConfig

MIN_TOKEN_CHARACTERS = 16
STATUS_JSON_VERSION = 1
NO_NODE_MESSAGE = (
    "This machine runs no node. `treadle cluster start` begins a cluster, and `treadle cluster join` joins one."
)

NodeIpFlag = Annotated[
    str | None, typer.Option(metavar="IP", help="Where the other nodes reach this machine.", show_default="found")
]
TokenFileFlag = Annotated[str | None, typer.Option(metavar="PATH", help="The cluster's token; - is stdin.")]
NoWorkersFlag = Annotated[bool, typer.Option("--no-workers", help="Offer no CPUs or GPUs: a node only for the daemon.")]
ForegroundFlag = Annotated[bool, typer.Option("--foreground", help="Stay until stopped, for systemd or a container.")]


def cluster_commands() -> typer.Typer:
    """The group of subcommands."""
    commands = typer.Typer(name="cluster", help="Make several machines one cluster for `serve --ray-address`.")
    for command in (start, join, status, stop, certify):
        commands.command()(command)
    return commands


def start(
    port: Annotated[
        int, typer.Option(metavar="N", min=1024, max=addresses.MAX_HEAD_PORT, help="The first of the ports.")
    ] = addresses.DEFAULT_HEAD_PORT,
    node_ip: NodeIpFlag = None,
    token_file: TokenFileFlag = None,
    no_workers: NoWorkersFlag = False,
    foreground: ForegroundFlag = False,
) -> None:
    """Begin a cluster, with this machine as its head. Its traffic is encrypted."""
    _require_linux()
    token_path = _stored_token_path()
    token = find_token(token_file, token_path) or ClusterToken(secrets.token_hex(32), "the new token")
    if len(token.secret) < MIN_TOKEN_CHARACTERS:
        raise TreadleError(f"{token.source} could be guessed: it needs {MIN_TOKEN_CHARACTERS} characters or more")
    ip = _checked_ip(node_ip or addresses.own_ip())
    config = _node_config(f"{ip}:{port}", ip, token, is_head=True, no_workers=no_workers)
    resources = _describe_resources(config.cpus, config.gpus)
    announcement = (
        f"The cluster's head is up at {config.address}, with {resources}.\n"
        f"Allow TCP ports {port}-{port + addresses.LAST_PORT_OFFSET} between its machines, and from nowhere else.\n"
        "To add a machine, run there:\n"
        f"  ssh {ip} cat {shlex.quote(str(token_path))} | treadle cluster join {config.address} --token-file -\n"
        "To serve, run here:\n"
        "  treadle serve --ray-address auto -m MODEL"
    )
    _run_node(config, token, announcement, foreground=foreground)


def join(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The head's, as `start` printed it.")],
    node_ip: NodeIpFlag = None,
    token_file: TokenFileFlag = None,
    no_workers: NoWorkersFlag = False,
    foreground: ForegroundFlag = False,
) -> None:
    """Add this machine to a cluster."""
    from treadle.daemon.cluster.nodes.head import probe_head

    _require_linux()
    head = addresses.parse_head_address(address)
    if head.port > addresses.MAX_HEAD_PORT:
        raise TreadleError(f"a node's ports follow the head's, which can be at most {addresses.MAX_HEAD_PORT}")
    token = find_token(token_file, _stored_token_path())
    if not token:
        raise TreadleError("give the cluster's token with --token-file: `treadle cluster start` printed where it is")
    ip = _checked_ip(node_ip or probe_head(head))
    config = _node_config(str(head), ip, token, is_head=False, no_workers=no_workers)
    resources = _describe_resources(config.cpus, config.gpus)
    announcement = (
        f"This machine is in the cluster of {head} as {config.node_ip}, with {resources}.\n"
        "A daemon that serves there finds it by itself. To begin one, run on any node:\n"
        "  treadle serve --ray-address auto -m MODEL"
    )
    _run_node(config, token, announcement, foreground=foreground)


def status(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show this machine's node and its cluster. The exit status is 0 only if the node is in it."""
    report = _status_report(NodeRecord.load_if_running())
    if as_json:
        print(json.dumps(report, indent=2))
    elif report["state"] == "stopped":
        print(NO_NODE_MESSAGE)
    else:
        print(f"This machine is {report['node_ip']}, the {report['role']} is {report['state']}.")
        print(f"  head     {report['address']}\n  token    {report['token_file']}\n  logs     {report['ray_logs']}")
        for node in report["nodes"]:
            label = f"{node['ip']} (head)" if node["is_head"] else node["ip"]
            print(f"  node     {label}: {_describe_resources(node['cpus'], node['gpus'])}")
        if report["error"]:
            print(f"  problem  {report['error']}")
    raise typer.Exit(0 if report["state"] == "up" else 1)


def stop() -> None:
    """End the node that `start` or `join` began on this machine, and nothing else."""
    from treadle.daemon.cluster.nodes import node_supervisor

    try:
        record = NodeRecord.load_if_running()
    except DamagedRecordError:
        _stop_without_record(is_damaged=True)
        return
    if not record:
        _stop_without_record(is_damaged=False)
        return
    node_supervisor.stop(record.pid, record.birth)
    if record.role == "head":
        print("The head has stopped. The other nodes wait for it, until `treadle cluster stop` is run on each.")
    else:
        print(f"This machine has left the cluster. To return: treadle cluster join {record.address}")


def certify(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write ca.crt, node.crt and node.key.")],
    token_file: TokenFileFlag = None,
) -> None:
    """Write this machine's TLS files, for a node that `ray start` is to begin. `start` and `join` need none."""
    from treadle.daemon.cluster.nodes.certificates import CertificateAuthority
    from treadle.daemon.cluster.nodes.tls import TLS_FILE_NAMES, write_certificate_files

    _require_linux()
    token = find_token(token_file, _stored_token_path())
    if not token:
        raise TreadleError("give the cluster's token with --token-file")
    issued = CertificateAuthority(token.secret).issue(list(addresses.interface_ips().values()))
    make_private_folder(folder)
    write_certificate_files(issued, [folder / name for name in TLS_FILE_NAMES.values()])


def _stop_without_record(*, is_damaged: bool) -> None:
    """`stop`, where node.json is damaged or names no live process. It says what it has ended, and what is left."""
    from treadle.daemon.cluster.nodes import node_supervisor

    if pid := node_supervisor.stop_unrecorded():
        NodeRecord.remove()
        print(f"node.json was damaged or missing. The node was found by its lock (process {pid}), and has stopped.")
    elif not is_damaged:
        print(NO_NODE_MESSAGE)
    elif node_supervisor.is_state_folder_locked():
        raise TreadleError(
            f"node.json is damaged, and the process that is using {state_folder()} is no node that can be seen from "
            "here, so both are left: stop it on its own machine, or in its own container"
        )
    else:
        NodeRecord.remove()
        print(f"node.json was damaged, and has been removed. {NO_NODE_MESSAGE}")


def _status_report(record: NodeRecord | None) -> dict[str, Any]:
    """What `status --json` prints. It asks the head for the cluster's nodes."""
    from treadle.daemon.cluster.isolation import set_ray_environment
    from treadle.daemon.cluster.nodes.head import HeadClient
    from treadle.daemon.cluster.nodes.tls import enable_ray_tls

    report: dict[str, Any] = {"version": STATUS_JSON_VERSION, "state": "stopped"}
    if not record:
        return report
    token_path = _stored_token_path()
    nodes = []
    error = None
    try:
        token = find_token(str(token_path))
        assert token
        set_ray_environment(token.secret)
        nodes = HeadClient(addresses.parse_head_address(record.address), token.source, enable_ray_tls(token)).nodes()
    except TreadleError as failure:
        error = str(failure) if token_path.exists() else "the node is still starting"
    return report | {
        "state": "up" if any(node.ip == record.node_ip for node in nodes) else "waiting",
        "error": error,
        "role": record.role,
        "address": record.address,
        "node_ip": record.node_ip,
        "pid": record.pid,
        "token_file": str(token_path),
        "ray_logs": f"{record.ray_folder}/session_latest/logs",
        "nodes": [
            {"id": node.id, "ip": node.ip, "is_head": node.is_head, "cpus": node.cpus, "gpus": node.gpus}
            for node in nodes
        ],
    }


def _stored_token_path() -> Path:
    return state_folder() / "token"


def _require_linux() -> None:
    if sys.platform != "linux":
        raise TreadleError("Ray joins machines only on Linux")


def _checked_ip(text: str) -> str:
    """The text, if it is an IPv4 address of this machine."""
    try:
        ip = IPv4Address(text)
    except ValueError:
        raise typer.BadParameter(f"{text[:80]!r} is not an IPv4 address", param_hint="--node-ip") from None
    if ip.is_unspecified or not addresses.is_local_ip(text):
        raise typer.BadParameter(f"{text} is not an address of this machine", param_hint="--node-ip")
    return text


def _node_config(address: str, ip: str, token: ClusterToken, *, is_head: bool, no_workers: bool) -> "NodeConfig":
    """This machine as a node that offers all its cores and GPUs, or none. `address` is the head's."""
    from treadle.daemon.cluster.nodes.ray_node import NodeConfig
    from treadle.daemon.settings.gpu_allotment import count_usable_gpus
    from treadle.daemon.settings.serve import ServeSettings
    from treadle.daemon.system.machine import inspect_machine

    cpus = 0 if no_workers else inspect_machine().cores
    gpus = 0 if no_workers else count_usable_gpus(ServeSettings())
    return NodeConfig(is_head, address, ip, cpus, gpus, token.source)


def _run_node(config: "NodeConfig", token: ClusterToken, announcement: str, *, foreground: bool) -> None:
    """Start the node under its supervisor, and print the announcement once it is up."""
    from treadle.daemon.cluster.nodes import node_supervisor

    if foreground:
        node_supervisor.supervise(config, token, lambda: print(announcement, flush=True))
    else:
        node_supervisor.supervise_in_background(config, token)
        print(announcement)


def _describe_resources(cpus: float, gpus: int) -> str:
    phrases = []
    for count, noun in ((cpus, "core"), (gpus, "GPU")):
        if count:
            phrases.append(f"1 {noun}" if count == 1 else f"{count:g} {noun}s")
    return " and ".join(phrases) or "no room for workers"
