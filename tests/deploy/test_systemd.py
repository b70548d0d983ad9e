import shlex
from collections import defaultdict

import pytest

from tests.deploy.files import DEPLOY, STOP_MARGIN_SECONDS, call, cluster_flags, serve_options
from tests.support.command_lines import refusal_of
from treadle.daemon.cluster.temp_folder import MAX_TEMP_PARENT_BYTES

pytestmark = pytest.mark.tier2

UNITS = ("treadle.service", "treadle-node.service")
PROGRAM = "/opt/treadle/bin/treadle"


def settings(*names):
    found = defaultdict(list)
    for name in names:
        for line in (DEPLOY / "systemd" / name).read_text().replace("\\\n", " ").splitlines():
            if "=" in line and line[0] != "#":
                found[line.partition("=")[0]].append(line.partition("=")[2])
    return found


def variables(unit):
    return dict(word.split("=") for line in unit["Environment"] for word in line.split())


@pytest.mark.parametrize("has_drop_ins", [False, True])
def test_systemd_has_no_complaint_and_rates_the_units_as_confined(has_drop_ins, tmp_path):
    files = {name: name for name in UNITS}
    if has_drop_ins:
        files |= {f"{unit}.d/gpu.conf": "gpu.conf" for unit in UNITS} | {f"{UNITS[0]}.d/cluster.conf": "cluster.conf"}
    for path, name in files.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text((DEPLOY / "systemd" / name).read_text().replace(PROGRAM, "/bin/true"))
    paths = [tmp_path / name for name in UNITS]
    assert "treadle" not in call("systemd-analyze", "verify", *paths)  # a misspelt key is only a warning
    for path in paths:
        call("systemd-analyze", "security", "--offline=yes", "--threshold=20", path)  # 2.0 of 10


def test_a_stop_signals_only_the_daemon_and_waits_for_its_drain():
    unit = settings(UNITS[0])
    program, *words = shlex.split(unit["ExecStart"][0])
    options = serve_options(words, variables(unit))
    assert (program, options.host, unit["KillMode"]) == (PROGRAM, "127.0.0.1", ["mixed"])
    assert int(unit["TimeoutStopSec"][0]) >= options.drain_seconds + STOP_MARGIN_SECONDS
    assert unit["RestartPreventExitStatus"] == ["2"]
    assert refusal_of("--no-such-flag")  # which holds its exit status to 2


@pytest.mark.parametrize("role", ["start", "join 10.0.0.1:6379 --no-workers"])
def test_the_node_stays_in_the_foreground_in_either_role(role):
    unit = settings(UNITS[1])
    flags = cluster_flags(shlex.split(unit["ExecStart"][0].replace("$ROLE", role))[1:])
    assert flags["foreground"]
    assert flags["token_file"] == "${CREDENTIALS_DIRECTORY}/" + unit["LoadCredential"][0].split(":")[0]


@pytest.mark.parametrize("name", UNITS)
def test_a_unit_waits_only_for_its_own_process_which_says_when_it_is_ready(name):
    unit = settings(name)
    assert (unit["Type"], unit["ExecStartPost"]) == (["notify"], [])
    assert "AF_UNIX" in unit["RestrictAddressFamilies"][0]


def test_a_daemon_on_a_node_shares_its_user_record_and_sockets():
    daemon, node = settings(UNITS[0], "cluster.conf"), settings(UNITS[1])
    assert serve_options(shlex.split(daemon["ExecStart"][0])[1:], variables(daemon)).ray_address == "auto"
    assert daemon["User"] == node["User"]
    shared = f"/var/lib/{daemon['StateDirectory'][0]}"
    assert variables(daemon)["XDG_STATE_HOME"] == variables(node)["XDG_STATE_HOME"] == shared
    assert variables(node)["TMPDIR"] == shared
    assert len(shared) <= MAX_TEMP_PARENT_BYTES
