"""Without keys each client address is a tenant, and only a trusted proxy can speak for one."""

import gc
import weakref
from ipaddress import ip_network

import pytest

from tests.daemon.calls import COMP, NATIVE, text_of
from tests.support.command_lines import refusal_of
from tests.support.server import eventually, serving
from treadle.daemon.tenants.keyring import MAX_IDLE_ADDRESSES, Keyring
from treadle.daemon.tenants.proxies import client_address

PROXY = "127.0.0.9"
CHECK, ABORT = "/api/extra/generate/check", "/api/extra/abort"
ENDLESS = {"prompt": "Once", "ignore_eos": True, "max_tokens": 30_000}


@pytest.fixture(scope="module")
def proxied(tiny_file):
    flags = "--trusted-proxy", PROXY, "--allow-anonymous", "--admin-key", "sesame"
    with serving("-m", tiny_file, "--in-process", "-np", 4, "-t", 1, *flags) as server:
        yield server


def cached_tokens(client, token, forwarded_for=None):
    headers = {"X-Forwarded-For": forwarded_for} if forwarded_for else None
    return client.post(NATIVE, {"prompt": [token] * 100, "n_predict": 1}, headers).json["timings"]["cache_n"]


def test_a_prompt_is_cached_only_for_its_own_address_whatever_a_client_claims(tiny_server):
    owner, stranger = tiny_server.from_address("127.0.0.2"), tiny_server.from_address("127.0.0.3")
    assert cached_tokens(owner, 41) == 0
    assert cached_tokens(stranger, 41, forwarded_for="127.0.0.2") == 0
    assert cached_tokens(owner, 41) > 0


@pytest.mark.parametrize(("token", "header"), [(43, "X-Forwarded-For"), (44, "X-Real-IP"), (45, "Forwarded")])
def test_the_clients_of_a_proxy_that_nobody_named_share_no_cached_prompt(tiny_server, token, header):
    def cached_for(client):
        body = {"prompt": [token] * 100, "n_predict": 1}
        return tiny_server.post(NATIVE, body, {header: client}).json["timings"]["cache_n"]

    assert [cached_for(client) > 0 for client in ("192.0.2.1", "192.0.2.2", "192.0.2.1")] == [False, False, True]


def test_clients_whose_proxy_does_not_know_their_address_share_no_cached_prompt(proxied):
    proxy = proxied.from_address(PROXY)
    assert [cached_tokens(proxy, 46, "unknown") for _ in range(2)] == [0, 0]


def test_behind_a_trusted_proxy_each_forwarded_address_is_a_tenant(proxied):
    proxy = proxied.from_address(PROXY)
    assert cached_tokens(proxy, 42, "192.0.2.1") == 0
    assert cached_tokens(proxy, 42, "192.0.2.1, 192.0.2.2") == 0  # the second client's own header names the first
    assert cached_tokens(proxied, 42, "192.0.2.1") == 0  # not through the proxy
    assert cached_tokens(proxy, 42, "192.0.2.1") > 0
    eventually(lambda: "client=192.0.2.2" in proxied.log)


def test_a_genkey_counts_only_for_its_own_forwarded_address(proxied):
    proxy, keyed = proxied.from_address(PROXY), {"genkey": "KCPP1234"}
    owner, other = {"X-Forwarded-For": "192.0.2.1"}, {"X-Forwarded-For": "192.0.2.2"}
    with proxy.sending("POST", COMP, ENDLESS | keyed, owner):
        eventually(lambda: text_of(proxy.post(CHECK, keyed, owner).json))
        assert text_of(proxy.post(CHECK, keyed, other).json) == ""
        assert [proxy.post(ABORT, keyed, who).json["success"] for who in (other, owner)] == ["false", "true"]


def test_a_genkey_that_fits_two_requests_fits_none_until_both_have_ended(proxied):
    keyed, admin = {"genkey": "KCPP1234"}, proxied.with_key("sesame")

    def is_out_of_reach():
        return (text_of(proxied.ask(CHECK, keyed)), proxied.ask(ABORT, keyed)["success"]) == ("", "false")

    eventually(lambda: not admin.busy_slots())
    with proxied.stream(COMP, ENDLESS | keyed):
        eventually(lambda: text_of(proxied.ask(CHECK, keyed)))
        with proxied.stream(COMP, ENDLESS | keyed) as second:
            next(second)
            assert is_out_of_reach()
            assert admin.busy_slots() == 2
        eventually(lambda: admin.busy_slots() == 1)
        assert is_out_of_reach()  # or the second user's last poll would read the first one's text
    eventually(lambda: not admin.busy_slots())
    with proxied.stream(COMP, ENDLESS | keyed):
        eventually(lambda: text_of(proxied.ask(CHECK, keyed)))


def test_anonymous_clients_cannot_see_the_admin_routes_and_are_no_label_there(proxied):
    assert proxied.with_key("a client's stand-in").post(NATIVE, {"prompt": "a", "n_predict": 1}).status == 200
    assert proxied.get("/metrics").status == 403
    metrics = proxied.with_key("sesame").get("/metrics")
    assert (metrics.status, b"127.0.0" in metrics.raw) == (200, False)


@pytest.mark.parametrize(
    ("peer", "headers", "client"),
    [
        ("192.0.2.1", ["192.0.2.2"], "192.0.2.1"),
        ("10.0.0.1", [], "10.0.0.1"),
        ("10.0.0.1", ["192.0.2.2"], "192.0.2.2"),
        ("10.0.0.1", ["192.0.2.9, 192.0.2.2, 10.0.0.2"], "192.0.2.2"),
        ("10.0.0.1", ["192.0.2.9", "192.0.2.2"], "192.0.2.2"),
        ("10.0.0.1", ["192.0.2.9, unknown"], "10.0.0.1"),
        ("10.0.0.1", ["192.0.2.9,"], "10.0.0.1"),
        ("10.0.0.1", ["192.0.2.2:4711"], "192.0.2.2"),
        ("10.0.0.1", ["::ffff:192.0.2.2"], "192.0.2.2"),
        ("::1", ["[2001:DB8:0::1]:4711"], "2001:db8::1"),
        ("::1", ["fe80::1%any text"], "fe80::1"),
    ],
)
def test_the_client_is_the_nearest_address_that_is_no_trusted_proxy(peer, headers, client):
    assert client_address(peer, headers, [ip_network("10.0.0.0/24"), ip_network("::1")]) == client


@pytest.mark.parametrize("proxy", ["nginx", "*", "0.0.0.0/0", "::/0", "10.0.0.5/8"])
def test_a_proxy_is_named_by_address_and_is_never_everybody(proxy):
    assert "--trusted-proxy" in refusal_of(f"-m a --trusted-proxy {proxy}")


def test_idle_addresses_are_forgotten_and_one_with_a_call_under_way_is_not():
    keyring = Keyring(admits_anonymous=True)
    busy, idle = keyring.identify([], "192.0.2.1"), weakref.ref(keyring.identify([], "192.0.2.2"))
    name = idle().name
    for number in range(MAX_IDLE_ADDRESSES):
        keyring.identify([], f"2001:db8::{number:x}")
    gc.collect()
    assert idle() is None
    assert keyring.identify([], "192.0.2.1") is busy
    assert keyring.identify([], "192.0.2.2").name == name != busy.name
