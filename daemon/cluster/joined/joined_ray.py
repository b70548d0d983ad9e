"""Workers on an existing Ray cluster, of which the daemon's machine is a node."""

import asyncio
import logging
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakSet

from treadle.daemon.cluster.errors import one_line
from treadle.daemon.cluster.isolation import disable_unwanted_services, set_ray_environment
from treadle.daemon.cluster.joined.joined_host import JoinedHost
from treadle.daemon.cluster.joined.node_inventories import NodeInventories
from treadle.daemon.cluster.joined.resources import ResourceBundle
from treadle.daemon.cluster.nodes.addresses import HostPort, is_local_ip, parse_head_address
from treadle.daemon.cluster.nodes.cluster_token import ClusterToken, find_token
from treadle.daemon.cluster.nodes.head import QUERY_SECONDS, ClusterNode, HeadClient
from treadle.daemon.cluster.nodes.records import NodeRecord
from treadle.daemon.cluster.nodes.state_files import state_folder
from treadle.daemon.cluster.nodes.tls import enable_ray_tls
from treadle.daemon.cluster.nodes.version import installed_version
from treadle.daemon.placement.inventory import Inventory
from treadle.daemon.placement.policy import PlacementRequest
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.system.threads import run_in_thread
from treadle.workers.protocol.errors import TreadleError

if TYPE_CHECKING:
    from treadle.daemon.cluster.joined.node_connection import NodeConnection

log = logging.getLogger(__name__)

START_SECONDS = 60
POLL_SECONDS = 0.5  # between questions to the head about its nodes
HEAD_LOST_SECONDS = 10  # without an answer, after which the daemon ends
STOP_SECONDS = 2


class JoinedRay:
    """The `Cluster` that the daemon joins. Its nodes may come and go, and the cluster outlives the daemon."""

    def __init__(self, address: str, settings: ServeSettings) -> None:
        """Whatever can be refused without asking the cluster is refused here, before a model is downloaded."""
        record = NodeRecord.load_if_running()
        self._address: HostPort | None = None  # the head's; if it is not known yet, Ray is asked for it at the start
        if address != "auto":
            self._address = parse_head_address(address)
        elif record:
            self._address = parse_head_address(record.address)
        self._token = _choose_token(settings, runs_treadle_node=record is not None)
        self._tls = enable_ray_tls(self._token)

        self.nodes: list[ClusterNode] = []
        self.node_inventories = NodeInventories(settings)
        self.version: str | None = None  # the daemon's own, once it has joined

        # For Ray's autoscaler.
        self._hosts: WeakSet[JoinedHost] = WeakSet()
        self._hosts_lock = threading.Lock()
        self._demand: list[ResourceBundle] = []
        self._sent_demand: list[ResourceBundle] = []
        self._demand_lock = threading.Lock()  # held while the demand is being sent

        self._connections: WeakSet[NodeConnection] = WeakSet()
        self._connections_lock = threading.Lock()

    @property
    def description(self) -> str:
        return f"on the Ray cluster of {self._address}"

    @property
    def inventories(self) -> Mapping[str, Inventory]:
        return self.node_inventories.by_node

    def host(self, settings: ServeSettings, request: PlacementRequest) -> JoinedHost:
        host = JoinedHost(self, settings, request)
        with self._hosts_lock:
            self._hosts.add(host)
        return host

    async def start(self, first_workers: int) -> None:
        set_ray_environment(self._token.secret if self._token else None)
        try:
            await asyncio.wait_for(run_in_thread("ray", self._join), START_SECONDS)
        except TreadleError:
            raise
        except Exception as error:
            cause = one_line(error) or f"no answer in {START_SECONDS} seconds"
            raise TreadleError(f"the Ray cluster of {self._address} could not be joined: {cause}") from error

    def find_node(self, node_id: str) -> ClusterNode | None:
        return next((node for node in self.nodes if node.id == node_id), None)

    def track(self, connection: "NodeConnection") -> "NodeConnection":
        """Have `stop` end this connection's worker."""
        with self._connections_lock:
            self._connections.add(connection)
        return connection

    async def watch(self) -> NoReturn:
        """Follow the cluster's nodes, and keep its autoscaler informed, until the head or our own node is lost."""
        loop = asyncio.get_running_loop()
        silent_seconds = 0.0
        while silent_seconds < HEAD_LOST_SECONDS:
            round_started_at = loop.time()
            await asyncio.sleep(POLL_SECONDS)
            try:
                nodes = await run_in_thread("nodes", self._head.nodes)
            except TreadleError:
                # Capped, so that a pause of the daemon itself does not count as the head's silence.
                silent_seconds += min(loop.time() - round_started_at, POLL_SECONDS + QUERY_SECONDS)
                continue
            silent_seconds = 0
            self.nodes = nodes
            if self._own_node not in nodes:
                raise TreadleError("this machine's node has left the cluster, and the daemon cannot go on without it")
            with self._hosts_lock:  # Models share nodes, so their demands do not add up.
                self._demand = max((host.demand for host in self._hosts), key=len, default=[])
            if self._demand != self._sent_demand and not self._demand_lock.locked():
                # Nothing waits for it. If it fails, the next round tries again.
                run_in_thread("demand", self._send_demand).cancel()
        raise TreadleError(f"Ray's head at {self._address} has not answered for {HEAD_LOST_SECONDS} seconds")

    async def stop(self) -> None:
        """End our workers and withdraw our demand, as far as that can be done in `STOP_SECONDS`."""
        jobs = []
        if self._connections:
            jobs.append(run_in_thread("leave", self._end_workers))
        if self._demand:
            self._demand = []
            jobs.append(run_in_thread("leave", self._send_demand))
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                await asyncio.gather(*jobs, return_exceptions=True)

    def _join(self) -> None:
        """Connect to the cluster. It runs off the main thread, where Ray leaves our signal handlers alone."""
        import ray

        services: Any = ray._private.services
        if self._address is None:
            self._address = _only_address(set(services.find_gcs_addresses()))
        token_source = self._token.source if self._token else "a daemon with no token"
        self._head = HeadClient(self._address, token_source, self._tls)
        nodes = self._head.nodes()
        local_node_ids = services.find_node_ids()
        own_node = next((node for node in nodes if node.id in local_node_ids and is_local_ip(node.ip)), None)
        if own_node is None:
            raise TreadleError(
                f"this machine is not a node of the cluster, as the daemon's must be: "
                f"run `treadle cluster join {self._address} --no-workers` here"
            )
        self._own_node = own_node
        self.version, _python = installed_version()
        if self._tls:
            self._tls.certify(own_node.ip)  # Workers call the daemon there.
        disable_unwanted_services()
        ray.init(
            str(self._head.address), _node_ip_address=own_node.ip, log_to_driver=False, logging_level=logging.CRITICAL
        )
        self.nodes = nodes

    def _send_demand(self) -> None:
        """Send our demand to Ray's autoscaler, if the cluster has one. The demand stands until the next call."""
        from ray.autoscaler.sdk import request_resources

        with self._demand_lock:
            demand = self._demand
            request_resources(bundles=demand)
            self._sent_demand = demand

    def _end_workers(self) -> None:
        import ray

        with self._connections_lock:
            replies = [connection.ask_to_quit() for connection in self._connections]
        pending = [reply for reply in replies if reply]
        ray.wait(pending, num_returns=len(pending), timeout=STOP_SECONDS / 2)


def _choose_token(settings: ServeSettings, runs_treadle_node: bool) -> ClusterToken | None:
    """The token to show the cluster, or None if the operator has turned authentication off."""
    treadle_file = state_folder() / "token"
    ray_file = Path.home() / ".ray/auth_token"
    stored_files = (treadle_file, ray_file) if runs_treadle_node else (ray_file, treadle_file)
    token = find_token(settings.ray_token_file, *stored_files)
    is_auth_disabled = os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled"
    if is_auth_disabled and not settings.ray_token_file and not runs_treadle_node:
        log.warning("WARNING: RAY_AUTH_MODE is disabled, so whoever reaches Ray's ports can run code on its nodes")
        return None
    if not token:
        raise TreadleError(
            "--ray-address needs the cluster's token: run `treadle cluster start` or `join` on this machine, "
            "or give --ray-token-file or RAY_AUTH_TOKEN"
        )
    return token


def _only_address(head_addresses: set[str]) -> HostPort:
    """The head that `--ray-address auto` means, given those of the Ray nodes that run on this machine."""
    if not head_addresses:
        raise TreadleError(
            "--ray-address auto found no Ray node on this machine: run `treadle cluster start` or `join`"
        )
    if len(head_addresses) > 1:
        choices = " or ".join(sorted(head_addresses))
        raise TreadleError(f"this machine is in several clusters: give --ray-address {choices}")
    return parse_head_address(head_addresses.pop())
