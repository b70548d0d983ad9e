"""The dashboard and the alerts, asked of a real Prometheus that scrapes a real daemon."""

import json
import math
import re
import shutil
import subprocess
import time
from contextlib import suppress
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest
import yaml

from tests.deploy.files import DEPLOY, call, load
from tests.support.server import eventually, free_port

pytestmark = pytest.mark.tier2

DASHBOARD = json.loads((DEPLOY / "compose/grafana/dashboard.json").read_text())
TARGETS = [(panel["title"], target) for panel in DASHBOARD["panels"] for target in panel["targets"]]
ALERTS = {rule["alert"]: rule["expr"] for rule in load("compose/alerts.yml")["groups"][0]["rules"]}
VARIABLES = {"$instance": ".+", "$__rate_interval": "1m", "$__range": "30m"}


@pytest.fixture(scope="module")
def ask(keyed_server, secrets, tmp_path_factory):
    """Asks Prometheus, once it has seen answers and a refusal. Only its target, key's path and pace are changed."""
    folder, port, config = tmp_path_factory.mktemp("prometheus"), free_port(), load("compose/prometheus.yml")
    [job] = config["scrape_configs"]
    job["static_configs"] = [{"targets": [f"127.0.0.1:{keyed_server.port}"]}]
    job["authorization"]["credentials_file"] = str(secrets / "metrics-key")
    job["scrape_interval"] = "500ms"
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(DEPLOY / "compose/alerts.yml", folder)
    call("promtool", "check", "config", "--lint-fatal", folder / "prometheus.yml")
    client = keyed_server.with_key((secrets / "client-key").read_text())

    def ask(query):
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", f"/api/v1/query?{urlencode({'query': query})}")
        with connection.getresponse() as response:
            assert response.status in (200, 503), response.read()
            return json.load(response)["data"]["result"] if response.status == 200 else []

    def has_seen_traffic():
        assert process.poll() is None
        client.ask("/v1/completions", {"prompt": "one two " * 20, "max_tokens": 4, "ignore_eos": True})
        assert keyed_server.get("/v1/models").status == 401
        with suppress(ConnectionError):
            return ask("min(changes(treadle_requests_total{outcome='length'}[1m])) >= 2")

    flags = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data", "--log.level=error"
    with subprocess.Popen(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]) as process:
        try:
            eventually(lambda: has_seen_traffic() or time.sleep(0.3))
            yield ask
        finally:
            process.kill()


def test_every_line_of_the_dashboard_has_numbers_and_a_legend(ask):
    for title, target in TARGETS:
        series = ask(target["expr"])
        assert series, (title, target)
        for sample in series:
            assert math.isfinite(float(sample["value"][1])), (title, target)
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(sample["metric"])


def test_the_headline_figures_are_those_of_one_idle_worker_that_has_had_cache_hits(ask):
    stats = {panel["title"]: panel["targets"][0]["expr"] for panel in DASHBOARD["panels"] if panel["type"] == "stat"}
    eventually(lambda: ask(f"{stats['Running']} == 0"))
    shown = {title: float(ask(query)[0]["value"][1]) for title, query in stats.items()}
    assert (shown["Ready workers"], shown["Queued"], shown["Failed requests"]) == (1, 0, 0)
    assert 0.5 < shown["Cache hits"] < 1
    assert shown["Tokens a second"] > 0


def test_every_alert_watches_a_number_and_is_quiet_on_a_healthy_daemon(ask):
    for name, query in ALERTS.items():
        assert ask(re.fullmatch(r"(.*) (?:==|>) [\d.]+", query)[1]), name
        assert not ask(query), name


def test_every_metric_and_label_value_that_is_named_exists(ask):
    queries = [
        *(target["expr"] for _, target in TARGETS),
        *ALERTS.values(),
        DASHBOARD["templating"]["list"][1]["query"],
    ]
    for name, matchers in set(re.findall(r"(treadle_\w+)({.*?})?", " ".join(queries))):
        assert ask(name), name
        for label, values in re.findall(r'(\w+)=~?"(.*?)"', matchers):
            for value in values.split("|"):
                assert ask(f'{name}{{{label}=~"{value}"}}'), (name, label, value)


def test_grafanas_own_models_keep_every_field_of_the_dashboard():
    from grafana_foundation_sdk.cog.encoder import JSONEncoder
    from grafana_foundation_sdk.cog.plugins import register_default_plugins
    from grafana_foundation_sdk.models.dashboard import Dashboard

    def lost(ours, theirs, path):
        if isinstance(ours, dict):
            return [
                lost_path
                for key, value in ours.items()
                for lost_path in lost(value, (theirs or {}).get(key), f"{path}.{key}")
            ]
        if isinstance(ours, list):
            return [
                lost_path for one, other in zip(ours, theirs or [], strict=True) for lost_path in lost(one, other, path)
            ]
        return [path] * (ours != theirs)

    register_default_plugins()
    assert lost(DASHBOARD, json.loads(JSONEncoder().encode(Dashboard.from_json(DASHBOARD))), "") == []
