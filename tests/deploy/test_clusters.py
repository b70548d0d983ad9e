"""The KubeRay manifests, and the file for Ray's cluster launcher."""

import re
import shlex
import sys
from importlib import metadata
from ipaddress import ip_address, ip_network
from pathlib import Path

import pytest
import yaml

from tests.deploy.files import DEPLOY, ROOT, STOP_MARGIN_SECONDS, call, cluster_flags, image, load, serve_options
from treadle.daemon.cluster import isolation
from treadle.daemon.cluster.nodes import ray_node, tls
from treadle.daemon.cluster.nodes.addresses import SERVICE_PORTS

pytestmark = pytest.mark.tier2

KUSTOMIZATION = load("kuberay/kustomization.yaml")
OBJECTS = [
    manifest
    for name in KUSTOMIZATION["resources"]
    for manifest in yaml.safe_load_all((DEPLOY / "kuberay" / name).read_text())
]
CLUSTER, DEPLOYMENT, SERVICE = (
    next(manifest for manifest in OBJECTS if manifest["kind"] == kind)
    for kind in ("RayCluster", "Deployment", "Service")
)
RAY_PODS = [group["template"] for group in (CLUSTER["spec"]["headGroupSpec"], *CLUSTER["spec"]["workerGroupSpecs"])]
DAEMON_POD = DEPLOYMENT["spec"]["template"]
[DAEMON], [SIDECAR] = DAEMON_POD["spec"]["containers"], DAEMON_POD["spec"]["initContainers"]


def daemon_options():
    [settings] = KUSTOMIZATION["configMapGenerator"]
    assert DAEMON["envFrom"] == [{"configMapRef": {"name": settings["name"]}}]
    return serve_options(DAEMON["args"], image()["ENV"] | dict(literal.split("=") for literal in settings["literals"]))


def volume_at(path, container, pod):
    [name] = [mount["name"] for mount in container["volumeMounts"] if Path(path).is_relative_to(mount["mountPath"])]
    [volume] = [volume for volume in pod["spec"]["volumes"] if volume["name"] == name]
    return volume


def selects(selector, pod):
    return selector["matchLabels"].items() <= pod["metadata"]["labels"].items()


def test_objects_and_the_rayclusters_pods_fit_the_strict_schemas_of_kubernetes():
    from kubernetes_validate import validate

    pods = [{"apiVersion": "v1", "kind": "Pod"} | pod for pod in RAY_PODS]
    for manifest in (*OBJECTS, *pods):
        if manifest is not CLUSTER:
            validate(manifest, "1.29", strict=True)  # the first with sidecars


def test_the_rayclusters_own_fields_have_the_names_and_types_of_kuberays_api():
    def kinds(fields):
        return {name: type(value) for name, value in fields.items()}

    spec, pods = CLUSTER["spec"], {"rayStartParams": dict, "template": dict}
    assert kinds(spec) == {"rayVersion": str, "headGroupSpec": dict, "workerGroupSpecs": list}
    assert kinds(spec["headGroupSpec"]) == pods
    for group in spec["workerGroupSpecs"]:
        assert kinds(group) == pods | {"groupName": str, "replicas": int, "minReplicas": int, "maxReplicas": int}
        assert group["minReplicas"] <= group["replicas"] <= group["maxReplicas"]


def test_every_container_is_confined_and_can_write_where_the_image_does():
    built = image()
    for pod in (*RAY_PODS, DAEMON_POD):
        user = pod["spec"]["securityContext"]
        assert f"{user['runAsUser']}:{user['runAsGroup']}" == built["USER"]
        assert pod["spec"]["enableServiceLinks"] is pod["spec"]["automountServiceAccountToken"] is False
        for container in (*pod["spec"]["containers"], *pod["spec"].get("initContainers", [])):
            assert container["image"] in {entry["name"] for entry in KUSTOMIZATION["images"]}
            assert container["securityContext"]["readOnlyRootFilesystem"]
            for path in ("/tmp", built["ENV"]["XDG_STATE_HOME"], *[built["VOLUME"]] * (container is not SIDECAR)):
                assert volume_at(path, container, pod).keys() & {"emptyDir", "persistentVolumeClaim"}


def test_nodes_join_the_heads_service_with_one_token_and_are_probed_on_their_ports():
    assert CLUSTER["spec"]["rayVersion"] == metadata.version("ray")
    assert CLUSTER["metadata"]["annotations"] == {"ray.io/overwrite-container-cmd": "true"}
    head, *nodes = [pod["spec"]["containers"][0] for pod in RAY_PODS]
    port = cluster_flags(head["args"])["port"]
    assert [entry["containerPort"] for entry in head["ports"]] == [port]
    for container, pod in zip((head, *nodes, SIDECAR), (*RAY_PODS, DAEMON_POD), strict=True):
        flags = cluster_flags(container["args"])
        assert flags["foreground"]
        assert flags["no_workers"] == (container is head or container is SIDECAR)
        assert container is head or flags["address"] == f"{CLUSTER['metadata']['name']}-head-svc:{port}"
        token = (
            flags["token_file"]
            or {variable["name"]: variable["value"] for variable in container["env"]}["RAY_AUTH_TOKEN_PATH"]
        )
        secret = volume_at(token, container, pod)["secret"]["secretName"]
        assert f"{secret} --from-file={Path(token).name}=" in (ROOT / "docs/deploy.md").read_text()
    for container in (head, *nodes):
        probed = port if container is head else port + 1 + SERVICE_PORTS.index("node_manager_port")
        assert container["readinessProbe"]["tcpSocket"] == container["livenessProbe"]["tcpSocket"] == {"port": probed}
    cluster_flags(SIDECAR["startupProbe"]["exec"]["command"][1:])
    assert "Secret" not in {manifest["kind"] for manifest in OBJECTS}


def test_the_daemon_is_behind_its_service_on_a_node_with_time_to_drain(keyed_server):
    options, spec = daemon_options(), DAEMON_POD["spec"]
    assert (options.ray_address, spec["shareProcessNamespace"], SIDECAR["restartPolicy"]) == ("auto", True, "Always")
    assert volume_at("/tmp", DAEMON, DAEMON_POD) is volume_at("/tmp", SIDECAR, DAEMON_POD)
    assert DAEMON["ports"] == [{"name": SERVICE["spec"]["ports"][0]["targetPort"], "containerPort": options.port}]
    assert selects({"matchLabels": SERVICE["spec"]["selector"]}, DAEMON_POD)
    sleep_seconds = int(DAEMON["lifecycle"]["preStop"]["exec"]["command"][1])
    assert spec["terminationGracePeriodSeconds"] >= sleep_seconds + options.drain_seconds + STOP_MARGIN_SECONDS
    paths = [DAEMON[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert paths == ["/livez", "/livez", "/readyz"]
    assert {keyed_server.get(path).status for path in paths} == {200}


def test_policies_cover_every_pod_and_open_only_the_api_and_downloads():
    common, own = [manifest["spec"] for manifest in OBJECTS if manifest["kind"] == "NetworkPolicy"]
    assert common["policyTypes"] == own["policyTypes"] == ["Ingress", "Egress"]
    assert all(selects(common["podSelector"], pod) for pod in (*RAY_PODS, DAEMON_POD))
    assert common["ingress"] == [{"from": [{"podSelector": common["podSelector"]}]}]
    assert [pod for pod in (*RAY_PODS, DAEMON_POD) if selects(own["podSelector"], pod)] == [DAEMON_POD]
    assert [rule["ports"] for rule in own["ingress"]] == [[{"port": daemon_options().port, "protocol": "TCP"}]]
    [block] = [
        to["ipBlock"] for policy in (common, own) for rule in policy["egress"] for to in rule["to"] if "ipBlock" in to
    ]
    assert any(ip_address("169.254.169.254") in ip_network(network) for network in block["except"])


def test_ray_accepts_the_launcher_file_and_the_flags_of_its_commands():
    """In a process of its own, since Ray reads its variables once, when it is imported. Nothing is started."""
    check = """if True:
        import shlex, sys, yaml
        from ray.autoscaler._private.util import prepare_config, validate_config
        from ray.scripts.scripts import cli

        config = yaml.safe_load(open(sys.argv[1]))
        validate_config(prepare_config(config))
        for line in config["head_start_ray_commands"] + config["worker_start_ray_commands"]:
            program, name, *flags = shlex.split(line)
            if program != "treadle":
                cli.commands[name].make_context(name, flags)
    """
    call(sys.executable, "-c", check, DEPLOY / "ray/cluster.yaml")


def test_the_launchers_nodes_are_isolated_like_our_own():
    config = load("ray/cluster.yaml")
    given = dict(re.findall(r"^export (RAY_\w+)=(.*)", (DEPLOY / "ray/environment").read_text(), re.MULTILINE))
    assert given.pop("RAY_AUTH_MODE") == config["auth_mode"] == "token"
    assert "://" not in given.pop("RAY_USAGE_STATS_REPORT_URL")
    assert given.pop("RAY_USE_TLS") == "1"
    for role in ("head", "worker"):
        program, *words = shlex.split(config[f"{role}_start_ray_commands"][-2])
        assert (program, words[1]) == ("treadle", "certify")
        folder = str(cluster_flags(words)["folder"]).replace("~", "$HOME")
        assert all(given[variable] == f'"{folder}/{name}"' for variable, name in tls.TLS_FILE_NAMES.items())
    given = {name: value for name, value in given.items() if name not in tls.TLS_FILE_NAMES}
    assert given.items() <= (isolation.PRIVACY_ENV | isolation.BEHAVIOUR_ENV | ray_node.DEFAULT_ENV).items()
    wanted = {"--disable-usage-stats", '--resources={"TPU":0}', f"--object-store-memory={isolation.OBJECT_STORE_BYTES}"}
    for role in ("head", "worker"):
        assert wanted <= set(shlex.split(config[f"{role}_start_ray_commands"][-1]))
