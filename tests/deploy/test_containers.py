"""The Dockerfile and Compose, as far as they can be checked with no engine."""

import json
import os
import sys
import tomllib
from importlib import metadata, resources
from pathlib import Path

import jsonschema
import pytest
from packaging.requirements import Requirement

from tests.deploy.files import DEPLOY, ROOT, STOP_MARGIN_SECONDS, call, image, load, serve_options, stages
from tests.support.server import free_port
from treadle.daemon.tenants.access import OpenServerError

pytestmark = pytest.mark.tier2

INSTRUCTIONS = {"CMD", "COPY", "ENTRYPOINT", "ENV", "EXPOSE", "HEALTHCHECK", "RUN", "USER", "VOLUME", "WORKDIR"}


def pins(path):
    lines = [Requirement(line) for line in path.read_text().splitlines() if line[0] not in "#-"]
    return {requirement.name: next(iter(requirement.specifier)).version for requirement in lines}


def mounts(service):
    """From each path in the container to its source."""
    found = {f"/run/secrets/{name}": f"../secrets/{name}" for name in service.get("secrets", [])}
    for volume in service["volumes"]:
        if isinstance(volume, str):
            volume = dict(zip(("source", "target"), volume.removesuffix(":ro").rsplit(":", 1), strict=True))
        found[volume["target"]] = volume["source"]
    return found


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_an_image_serves_on_its_port_as_a_plain_user_with_no_compiler(target):
    built = image(target)
    options = serve_options([*built["CMD"], "-hf", "a/b"], built["ENV"])
    assert (options.host, str(options.port)) == ("0.0.0.0", built["EXPOSE"])
    with pytest.raises(OpenServerError):
        options.access.exposure(options.host, options.has_client_keys)
    assert built["ENTRYPOINT"][-1] == "treadle"
    assert int(built["USER"].split(":")[0]) > 0
    assert built["ENV"]["HOME"] == built["ENV"]["XDG_CACHE_HOME"] == built["VOLUME"]
    assert not any("gcc" in value for _, value in stages()[target])


def test_the_build_is_sent_all_that_it_copies_and_nothing_else():
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    assert rules[0] == "*"
    sent = {Path(rule[1:]) for rule in rules if rule[0] == "!"}
    copied = set()
    for name, value in {step for steps in stages().values() for step in steps}:
        assert name in INSTRUCTIONS
        if name == "COPY" and value.startswith("--from="):
            assert value.split()[0].removeprefix("--from=") in stages()
        elif name == "COPY":
            copied |= set(map(Path, value.split()[:-1]))
    assert all((ROOT / source).exists() for source in copied)
    pairs = {(one, other) for one in copied for other in sent if one.is_relative_to(other) or other.is_relative_to(one)}
    assert ({one for one, _ in pairs}, {other for _, other in pairs}) == (copied, sent)
    linked = {path.resolve().relative_to(ROOT) for path in (ROOT / "src/treadle").iterdir() if path.is_symlink()}
    assert linked <= copied


def test_the_cuda_image_locks_the_whole_extra_at_the_versions_that_are_tested():
    locked, served = pins(DEPLOY / "docker/cuda.txt"), pins(ROOT / "requirements/serve.txt")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted, needed = list(map(Requirement, project["optional-dependencies"]["cuda13"])), set()
    for requirement in wanted:  # which grows
        if requirement.name not in served:
            assert locked[requirement.name] in requirement.specifier
            needed.add(requirement.name)
            for other in map(Requirement, metadata.requires(requirement.name) or []):
                if not other.marker or any(
                    other.marker.evaluate({"extra": name}) for name in ("", *requirement.extras)
                ):
                    wanted.append(other)
    assert needed == set(locked)
    tested = pins(ROOT / "requirements/cuda.txt")
    assert all(locked[name] == tested[name] for name in ("cupy-cuda13x", "cuda-toolkit"))


def test_the_health_check_needs_no_key_ignores_proxies_and_fails_with_no_daemon(keyed_server):
    *_, script = json.loads(image()["HEALTHCHECK"].partition("CMD")[2])
    assert ("COPY", f"deploy/docker/health.py {script}") in stages()["cpu"]
    command, closed = (sys.executable, "-I", "-S", DEPLOY / "docker/health.py"), free_port()
    variables = os.environ | {"http_proxy": f"http://127.0.0.1:{closed}", "no_proxy": ""}
    call(*command, env=variables | {"TREADLE_PORT": str(keyed_server.port)})
    with pytest.raises(AssertionError, match=f"nothing answers on port {closed}"):
        call(*command, env=variables | {"TREADLE_PORT": str(closed)})


def test_secrets_are_private_random_kept_and_out_of_git(secrets):
    made = {path: path.read_text() for path in secrets.rglob("*") if path.is_file()}
    assert len(set(made.values())) == 5
    assert min(map(len, made.values())) == 64
    assert secrets.stat().st_mode & 0o777 == 0o700
    call(DEPLOY / "make-secrets", secrets)
    assert made == {path: path.read_text() for path in made}
    call("git", "check-ignore", "deploy/secrets/ray-token", cwd=ROOT)


@pytest.mark.parametrize("name", ["compose.yaml", "compose.cuda.yaml"])
def test_compose_files_fit_the_specification_and_name_a_stage(name):
    schema = resources.files("check_jsonschema") / "builtin_schemas/vendor/compose-spec.json"
    jsonschema.validate(compose := load(f"compose/{name}"), json.loads(schema.read_text()))
    service = compose["services"]["treadle"]
    assert service["image"] == f"treadle-{service['build']['target']}"
    assert service["build"]["target"] in stages()


def test_compose_publishes_only_on_loopback_and_mounts_what_exists(secrets):
    compose = load("compose/compose.yaml")
    assert all(secret == {"file": f"../secrets/{name}"} for name, secret in compose["secrets"].items())
    assert "ports" not in compose["services"]["prometheus"], "it has no login"
    for service in compose["services"].values():
        assert all(port.startswith(("127.0.0.1:", "${API_ADDRESS:-127.0.0.1}:")) for port in service.get("ports", []))
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        for source in mounts(service).values():
            path = DEPLOY / "compose" / source.replace("../secrets", str(secrets))
            assert path.exists() or source in (*compose["volumes"], "${MODELS:-./models}")


def test_the_services_of_compose_find_each_other_and_their_files():
    services = load("compose/compose.yaml")["services"]
    daemon, prometheus, grafana = services["treadle"], services["prometheus"], services["grafana"]
    on_gpus = dict(
        variable.split("=") for variable in load("compose/compose.cuda.yaml")["services"]["treadle"]["environment"]
    )
    options = serve_options(daemon["command"], image()["ENV"] | on_gpus)
    assert options.device == "cuda"
    assert int(daemon["stop_grace_period"].removesuffix("s")) >= options.drain_seconds + STOP_MARGIN_SECONDS
    assert daemon["ports"][0].endswith(f":{options.port}")
    flags = dict(word.split("=") for word in daemon["command"][1:])
    assert {flags["--config"], str(Path(flags["--api-key-file"]).parent)} <= set(mounts(daemon))

    [job] = load("compose/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"treadle:{options.port}"]}]
    assert not options.access.hosts, "the daemon would check Prometheus's Host header"
    assert job["authorization"]["credentials_file"] in mounts(prometheus)

    [source], [provider] = (
        load("compose/grafana/datasource.yml")["datasources"],
        load("compose/grafana/provider.yml")["providers"],
    )
    assert source["url"] == f"http://prometheus:{prometheus['expose'][0]}"
    assert source["jsonData"]["timeInterval"] == load("compose/prometheus.yml")["global"]["scrape_interval"]
    paths = [Path(value) for value in grafana["environment"].values() if value.startswith("/")]
    assert set(map(str, paths)) <= set(mounts(grafana))
    assert Path(provider["options"]["path"]) in {path.parent for path in paths}
