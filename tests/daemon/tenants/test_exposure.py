"""Safety settings fail closed: a daemon is open only if its operator said so."""

import socket
import subprocess
import sys

import pytest

from tests.daemon.calls import COMP
from tests.support.command_lines import refusal_of, settings_of
from tests.support.machines import ip, run_sealed
from tests.support.server import TREADLE, eventually, serving
from treadle.daemon.server.credentials import Credentials
from treadle.daemon.tenants.access import Exposure, OpenServerError

ASK = {"prompt": "a", "max_tokens": 1}


def exposure_of(line, address, **variables):
    options = settings_of(f"-m a {line}", **variables)
    return options.access.exposure(address, needs_key=not Credentials(options).keyring.admits_anonymous)


@pytest.mark.parametrize(
    "name",
    [
        *("TREADLE_API_KEY", "TREADLE_ADMIN_KEY", "TREADLE_API_KEY_FILE", "TREADLE_CONFIG"),
        *("TREADLE_SSL_CERT_FILE", "TREADLE_SSL_KEY_FILE"),
        *("LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE", "LLAMA_ARG_SSL_CERT_FILE"),
    ],
)
@pytest.mark.parametrize("value", ["", "\r"])
def test_an_empty_safety_variable_is_refused_by_name(name, value):
    complaint = refusal_of("-m a", **{name: value})
    assert name in complaint
    assert "remove this setting" in complaint


@pytest.mark.parametrize(
    "line", ["api-key = []", 'api-key = ""', 'api-key = [""]', "admin-key = []", 'api-key-file = ""']
)
def test_an_empty_safety_setting_in_a_file_is_refused_by_name(tmp_path, line):
    (tmp_path / "c").write_text(line)
    assert f"{line.split()[0]} in {tmp_path}/c" in refusal_of(f"-m a --config {tmp_path}/c")


def test_an_empty_list_in_a_variable_is_refused_unless_a_flag_replaces_it():
    assert "TREADLE_API_KEY" in refusal_of("-m a", TREADLE_API_KEY="[]")
    assert settings_of("-m a --api-key k", TREADLE_API_KEY="").api_keys == ("k",)


@pytest.mark.parametrize("name", ["TREADLE_API_KEY", "TREADLE_ADMIN_KEY", "LLAMA_API_KEY"])
@pytest.mark.parametrize("key", ["${KEY}", "${KEY:-}", "$(KEY)", "%KEY%", "{{ key }}", "<no value>", "sk-one,null"])
def test_a_placeholder_in_a_variable_is_not_a_key(name, key):
    complaint = refusal_of("-m a", **{name: key})
    assert name in complaint
    assert "Give the key itself" in complaint


def test_the_next_flag_is_not_a_key_but_a_random_one_with_its_symbols_is():
    assert "placeholder" in refusal_of("-m a --api-key --no-slots")
    assert settings_of("-m a --api-key '--x7Qp,$2b$9z,nullx'").api_keys == ("--x7Qp", "$2b$9z", "nullx")


def test_an_empty_list_of_origins_allows_none(tmp_path):
    (tmp_path / "c").write_text("cors-origin = []")
    assert settings_of(f"-m a --config {tmp_path}/c").access.origins == ()


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
@pytest.mark.parametrize("line", ["", "--allowed-host llm.example", "--trusted-proxy 192.0.2.2"])
def test_beyond_loopback_a_daemon_needs_a_key_or_to_be_told_that_it_needs_none(address, line):
    with pytest.raises(OpenServerError, match="--api-key or --api-key-file, or --allow-anonymous"):
        exposure_of(line, address)


@pytest.mark.parametrize(
    ("line", "address", "checks_host", "is_private"),
    [
        ("", "127.0.0.1", True, True),
        ("", "::1", True, True),
        ("--allowed-host llm.example", "127.0.0.1", True, False),
        ("--trusted-proxy 127.0.0.1", "127.0.0.1", True, False),
        ("--allow-anonymous", "0.0.0.0", True, False),
        ("--allow-anonymous --admin-key k", "0.0.0.0", True, False),
        ("--api-key k", "0.0.0.0", False, False),
        ("--api-key k --allowed-host llm.example", "0.0.0.0", True, False),
    ],
)
def test_any_host_name_is_answered_only_behind_a_key(line, address, checks_host, is_private):
    assert exposure_of(line, address) == Exposure(checks_host, is_private)


@pytest.mark.parametrize("line", ["--api-key k --allow-anonymous", "--admin-key k"])
def test_a_key_closes_the_server_unless_it_is_an_admin_key_beside_allow_anonymous(line):
    keyring = Credentials(settings_of(f"-m a {line}")).keyring
    assert keyring.identify([], "127.0.0.1") is keyring.unauthenticated


@pytest.mark.parametrize("path", ["/metrics", "/slots", "/workers", "/console/activity"])
def test_without_keys_the_admin_routes_are_closed_to_a_proxys_clients(tiny_server, path):
    assert tiny_server.request("GET", path, headers={"Sec-Fetch-Site": "same-origin"}).status == 200
    assert tiny_server.request("GET", path, headers={"X-Forwarded-For": "192.0.2.1"}).status == 403


@pytest.mark.tier2
def test_a_daemon_on_every_address_starts_only_when_told_and_still_keeps_pages_out(tiny_file):
    run_sealed("tests.daemon.tenants.test_exposure", tiny_file)


def serve_on_every_address(model):
    """In namespaces of its own, where there is only loopback."""
    ip("link set lo up")
    flags = "-m", model, "--in-process", "--host", "0.0.0.0"
    refused = subprocess.run([*TREADLE, "serve", *flags], capture_output=True, text=True)
    assert (refused.returncode, "--allow-anonymous" in refused.stderr) == (2, True), refused.stderr
    with serving(*flags, "--allow-anonymous") as server:
        assert server.post(COMP, ASK).status == 200
        assert server.post(COMP, ASK, {"Host": "rebound.example", "Origin": "http://rebound.example"}).status == 403
        assert server.post("/workers/0/drain", None).status == server.get("/slots").status == 403
    with serving("-m", model, "--in-process", "--host", "::", "--allow-anonymous") as server:
        assert server.post(COMP, ASK).status == 200  # over IPv4
        eventually(lambda: "client=127.0.0.1 " in server.log)
        socket.create_connection(("::1", server.port)).close()


if __name__ == "__main__":
    serve_on_every_address(sys.argv[1])
