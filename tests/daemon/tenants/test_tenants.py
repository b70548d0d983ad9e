"""A real daemon with keys, TLS and a JSON log."""

import json
import re
import ssl
import subprocess
from itertools import count
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.daemon.calls import CHAT, COMP, FRUIT, KOBOLD, KOBOLD_STREAM, NATIVE, text_of
from tests.daemon.dialects.test_sillytavern import SENT
from tests.support.server import eventually, starting, strict_json
from treadle.daemon.server.credentials import Credentials
from treadle.daemon.server.routes import all_routes
from treadle.daemon.settings.serve import ServeSettings
from treadle.workers.protocol.errors import InputError

LIMITS = {"root": "admin = true", "pair": "max-concurrent = 2", "slow": "tokens-per-minute = 60"}
NAMES = ("alice", "bob", "carol", *LIMITS)
KEYS = "version = 1\n" + "".join(f'[keys.{name}]\nkey = "sesame-{name}"\n{LIMITS.get(name, "")}\n' for name in NAMES)
KEYS += '[keys."José García"]\nkey = "sesame-jose"\n'
ENDLESS = {"prompt": "Once", "ignore_eos": True, "max_tokens": 30_000}
SHORT = ENDLESS | {"max_tokens": 8}
versions = count()


def certify(folder, name, *more):
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -addext subjectAltName=IP:127.0.0.1"
    flags = "-subj", f"/CN={name}", "-out", certificate, "-keyout", key, *(more or ["-nodes"])
    subprocess.run([*words.split(), *flags], check=True, capture_output=True)
    return certificate, key


def mount(folder, keys=KEYS, tls="first"):
    """As Kubernetes updates a Secret: the files are links through one link, which is swapped."""
    (version := folder / f"..{next(versions)}").mkdir()
    if keys is not None:
        (version / "keys").write_text(keys)
    for kind in ("crt", "key"):
        (version / kind).write_bytes((folder / f"{tls}.{kind}").read_bytes())
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").replace(folder / "..data")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mounted")
    for name in ("first", "second"):
        certify(folder, name)
    for name in ("keys", "crt", "key"):
        (folder / name).symlink_to(f"..data/{name}")
    mount(folder)
    return folder


@pytest.fixture(scope="module")
def server(tiny_file, folder):
    flags = "--api-key-file", folder / "keys", "--ssl-cert-file", folder / "crt", "--ssl-key-file", folder / "key"
    more = "--api-key", "sesame-1,sesame-2", "--log-format", "json", "--mlock", "--keep", 1, "--embeddings"
    with starting("-m", tiny_file, "--in-process", "-a", "tiny", "-np", 4, "-t", 1, *flags, *more) as server:
        server.tls = ssl.create_default_context(cafile=folder / "first.crt")
        server.tls.load_verify_locations(folder / "second.crt")
        server.wait_until_ready()
        yield server
        assert server.stop() == 0
        assert all(
            {"time", "level", "message"} <= record.keys() and "trace" not in record for record in records(server)
        )
        assert "sesame" not in server.log


@pytest.fixture
def of(server):
    yield lambda name: server.with_key(f"sesame-{name}")
    eventually(lambda: not server.with_key("sesame-root").busy_slots())


def records(server):
    return [strict_json(line) for line in server.log.split("\n")[:-1]]


def record_of(server, answer):
    return eventually(lambda: [r for r in records(server) if r.get("request_id") == answer.headers["X-Request-Id"]])[0]


def test_every_route_needs_a_key_but_the_few_that_the_manual_names(server, of):
    def statuses(client):
        routes = [route for route in all_routes() if "/latest/" not in route.path]
        urls = {route.path: (route.method, re.sub(r"\{.*?\}", "99", route.path)) for route in routes}
        return {path.rstrip("/"): client.request(*route).status for path, route in urls.items()}

    assert {path for path, status in statuses(server).items() if status != 401} == {
        *("", "/console/static/{name:.+}", "/console/session", "/health", "/v1/health", "/livez", "/readyz"),
        *("/api/extra/version", "/api/v1/info/version", "/api/v1/model"),
    }
    assert {path for path, status in statuses(of("alice")).items() if status in (401, 403)} == {
        *("/workers", "/workers/replace", "/workers/{id}/drain", "/workers/{id}/resume", "/workers/{id}/replace"),
        *("/slots", "/metrics", "/console/activity", "/console/plan", "/usage"),
        *("/models/load", "/models/unload", "/models/{name:.+}"),
        *("/lora-adapters", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
    }
    assert [server.get("/unknown").status, of("1").get("/unknown").status] == [401, 404]
    assert of("2").get("/metrics").json["error"]["type"] == "permission_error"
    assert not any(b"sesame" in of("root").get(path).raw for path in ("/props", "/metrics", "/workers", "/slots"))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "bearer  sesame-1"}, 200),
        ({"Authorization": "sesame-2"}, 200),
        ({"X-Api-Key": "sesame-bob", "Authorization": "Basic dXNlcg=="}, 200),
        ({"Authorization": "Bearer"}, 401),
        ({"Authorization": "Bearer sesame-"}, 401),
        ({"Authorization": "Bearer sesame-1,sesame-2"}, 401),
        ({"X-Api-Key": "sesame-\xff"}, 401),
    ],
)
def test_a_key_comes_in_either_header(server, headers, status):
    answer = server.request("GET", "/v1/models", headers=headers)
    assert (answer.status, "WWW-Authenticate" in answer.headers) == (status, status == 401)
    assert b"sesame" not in answer.raw


def test_real_clients_connect_with_a_key(server, of):
    for sent in SENT:
        is_keyless = sent["mode"] == "KoboldAI Classic" and sent["method"] == "GET"
        body = sent["body"] and sent["body"] | {"max_tokens": 1}
        assert (server if is_keyless else of("1")).request(sent["method"], sent["path"], body).status == 200
    assert [caller.get("/api/v1/model").json["result"] for caller in (server, of("1"))] == ["protected-model", "tiny"]
    assert server.get("/api/extra/version").json["protected"]
    asking = {"Origin": "http://localhost:8000", "Access-Control-Request-Method": "POST"}
    assert server.request("OPTIONS", CHAT, headers=asking).status == 204
    with openai.DefaultHttpxClient(verify=server.tls, trust_env=False) as http:
        client = openai.OpenAI(base_url=f"https://127.0.0.1:{server.port}/v1", api_key="sesame-1", http_client=http)
        assert client.models.list().data[0].id == "tiny"
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("path", [COMP, CHAT, NATIVE, KOBOLD, KOBOLD_STREAM])
def test_cached_pages_are_shared_only_within_a_tenant(server, of, path):
    text = f"{path} and so on. " * 40
    body = {"max_tokens": 1} | ({"messages": [{"role": "user", "content": text}]} if path == CHAT else {"prompt": text})
    found = [record_of(server, of(name).post(path, body)) for name in ("alice", "alice", "bob")]
    assert [record["tenant"] for record in found] == ["alice", "alice", "bob"]
    assert found[1]["cached_tokens"] > 100 > found[2]["cached_tokens"]  # a template's opening may be bob's own


def test_a_tenant_can_neither_see_nor_abort_anothers_generation(of):
    keyed = {"genkey": "KCPP1234"}
    with of("alice").stream(COMP, ENDLESS | keyed) as stream:
        eventually(lambda: text_of(next(stream)))
        assert text_of(of("carol").ask("/api/extra/generate/check", keyed)) == ""
        assert of("carol").ask("/api/extra/abort", keyed)["success"] == "false"
        assert [of(name).get("/api/extra/perf").json["idle"] for name in ("alice", "carol")] == [0, 1]
        assert text_of(of("alice").ask("/api/extra/generate/check", keyed))
        assert of("alice").ask("/api/extra/abort", keyed)["success"] == "true"
        list(stream)
    alice, carol = (of(name).get("/api/extra/perf").json for name in ("alice", "carol"))
    assert alice["last_token_count"] > carol["last_token_count"] == carol["total_gens"] == 0


def test_choices_and_lists_keep_to_the_concurrency_limit(of):
    pair = of("pair")
    for many in ({"n": 4}, {"prompt": ["a", "b", "c", "d"]}):
        with pair.stream(COMP, ENDLESS | many) as stream:
            next(stream)
            assert of("root").busy_slots() == 2
            for path, body in ((CHAT, FRUIT), ("/v1/embeddings", {"input": "a"})):
                answer = pair.post(path, body)
                assert (answer.status, answer.headers["Retry-After"]) == (429, "1")
            of("bob").ask(COMP, SHORT)
        eventually(lambda: not of("root").busy_slots())
    body = SHORT | {"n": 4, "seed": 1}
    assert pair.ask(COMP, body)["choices"] == of("bob").ask(COMP, body)["choices"]


@pytest.mark.parametrize("path", [COMP, CHAT, "/v1/embeddings"])
def test_a_key_at_its_limit_is_refused_before_it_has_sent_its_body(of, path):
    """The first two calls are still uploading, and count already."""
    promise = {"X-Api-Key": "sesame-pair", "Content-Length": str(6 << 20)}
    with of("pair").sending("POST", path, b"{", promise), of("pair").sending("POST", path, b"{", promise):
        eventually(lambda: of("pair").post(path, b"not JSON").status == 429)
        assert of("pair").request("POST", path, b"{", promise).status == 429
    eventually(lambda: of("pair").post(path, b"not JSON").status == 400)


def test_a_call_that_takes_every_slot_gives_one_up_to_another_tenant(of):
    with of("alice").stream(COMP, ENDLESS | {"n": 4}) as stream:
        next(stream)
        assert of("root").busy_slots() == 4
        assert of("bob").ask(COMP, SHORT)["usage"]["completion_tokens"] == 8
        eventually(lambda: of("root").busy_slots() == 4)
        assert b"treadle_preemptions_total 0" not in of("root").get("/metrics").raw


def test_a_batch_waits_for_its_tokens_and_a_new_call_is_told_how_long(of):
    with of("slow").sending("POST", "/v1/embeddings", {"input": [[5] * 600] * 50}):
        spent = 'treadle_tenant_tokens_total{kind="prompt",tenant="slow"}'
        eventually(lambda: spent in of("root").get("/metrics").raw.decode())
        answer = of("slow").post(COMP, SHORT)
        assert (answer.status, answer.json["error"]["type"]) == (429, "rate_limit_error")
        assert 400 < int(answer.headers["Retry-After"]) <= 541
        of("bob").ask(COMP, SHORT)
        assert f"{spent} 600.0" in of("root").get("/metrics").raw.decode()


def test_files_are_reloaded_and_a_bad_one_keeps_the_certificate_and_no_removed_key(server, of, folder):
    def common_name():
        with server.sending("GET", "/livez") as connection:
            return connection.sock.getpeercert()["subject"][0][0][1]

    assert common_name() == "first"
    mount(folder, KEYS.replace("sesame-bob", "sesame-dave"), "second")
    eventually(lambda: of("dave").get("/props").status == 200 and common_name() == "second")
    assert of("bob").get("/props").status == 401
    (folder / "mixed.crt").write_bytes((folder / "first.crt").read_bytes())
    (folder / "mixed.key").write_bytes((folder / "second.key").read_bytes())
    mount(folder, KEYS.replace("sesame-bob", "sesame-dave").replace('"sesame-carol"', "oops"), "mixed")
    eventually(lambda: "Keeping the 6 old keys" in server.log)
    assert [of(name).get("/props").status for name in ("dave", "carol")] == [200, 401]
    assert b"treadle_key_file_stale 1" in of("root").get("/metrics").raw
    for keys, words in (("", "it holds no key"), (None, "No such file")):
        mount(folder, keys, "mixed")
        eventually(lambda words=words: words in server.log and "keeping the old certificate" in server.log)
        assert [caller.get("/props").status for caller in (server, of("dave"), of("bob"), of("1"))] == [
            401,
            401,
            401,
            200,
        ]
        assert common_name() == "second"
    mount(folder)
    eventually(lambda: of("bob").get("/props").status == 200)


def test_a_bad_certificate_or_key_is_named(folder):
    (certificate, key), locked = (
        (folder / "first.crt", folder / "first.key"),
        certify(folder, "x", "-passout", "pass:abcd"),
    )
    (folder / "cut").write_text(certificate.read_text()[:200])
    for files, words in (
        ((folder / "none", key), "cannot read --ssl-cert-file .*none"),
        ((key, certificate), "--ssl-cert-file .* holds no certificate"),
        ((certificate, certificate), "--ssl-key-file .* holds no private key"),
        ((certificate, folder / "second.key"), "the key is not that certificate's"),
        ((folder / "cut", key), "one is damaged"),
        (locked, "is encrypted"),
    ):
        with pytest.raises(InputError, match=words):
            Credentials(ServeSettings(tls_files=tuple(map(str, files))))


def test_a_persons_name_stays_text_in_the_log_and_the_metrics_and_is_in_no_header(server, of):
    answer = of("jose").post(COMP, SHORT)
    assert (answer.status, record_of(server, answer)["tenant"]) == (200, "José García")
    assert not any("Garc" in value for value in answer.headers.values())
    assert 'tenant="José García"' in of("root").get("/metrics").raw.decode()


def test_each_call_is_logged_with_its_id_and_counts_and_without_its_text(server, of):
    headers = {"X-Api-Key": "sesame-alice", "X-Request-Id": "trace-1"}
    answer = server.post(COMP + "?key=sesame-alice", SHORT | {"prompt": "marmalade", "n": 2}, headers)
    record, usage = record_of(server, answer), answer.json["usage"]
    expected = {"request_id": "trace-1", "tenant": "alice", "route": COMP, "status": 200, "requests": 2}
    assert record.items() >= (expected | {"generated_tokens": usage["completion_tokens"]}).items()
    assert record["queue_seconds"] <= record["first_token_seconds"] <= record["seconds"]
    refused = server.post(COMP, {"prompt": "a", "top_p": "marmalade"}, headers | {"X-Request-Id": 'a" b'})
    assert re.fullmatch("[0-9a-f]{16}", refused.headers["X-Request-Id"])
    assert record_of(server, refused)["status"] == 400
    assert "marmalade" not in server.log
    assert "--mlock" in json.loads(server.log.partition("\n")[0])["message"]


def test_metrics_add_up_what_the_answers_report_and_match_the_manual(of):
    def scrape():
        families = list(text_string_to_metric_families(of("root").get("/metrics").raw.decode()))
        return families, {
            " ".join([s.name, *s.labels.values()]): s.value for family in families for s in family.samples
        }

    _, before = scrape()
    timings = [
        of("alice").ask(NATIVE, {"prompt": [7] * 100, "ignore_eos": True, "n_predict": 300})["timings"] for _ in "ab"
    ]
    families, after = scrape()
    total = {name: sum(timing[name] for timing in timings) for name in timings[0]}
    assert total["cache_n"] > 0
    expected = {
        "treadle_requests_total length": 2,
        "treadle_http_responses_total /completion 200": 2,
        "treadle_queue_seconds_count": 2,
        "treadle_first_token_seconds_count": 2,
        "treadle_prompt_tokens_total": 200,
        "treadle_cached_tokens_total": total["cache_n"],
        "treadle_generated_tokens_total": 600,
        "treadle_computed_tokens_total": total["prompt_n"] + 598,
        "treadle_tenant_tokens_total generated alice": 600,
        "llamacpp:prompt_tokens_total": total["prompt_n"],
        "llamacpp:prompt_seconds_total": total["prompt_ms"] / 1000,
        "llamacpp:tokens_predicted_total": 600,
        "llamacpp:tokens_predicted_seconds_total": total["predicted_ms"] / 1000,
    }
    gained = {name: value - before.get(name, 0) for name, value in after.items()}
    assert {name: gained[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert 0 < gained["treadle_inter_token_seconds_count"] <= 598
    assert 0 < gained["treadle_sampling_seconds_total"] < gained["treadle_busy_seconds_total"]
    assert after["llamacpp:predicted_tokens_seconds"] == pytest.approx(598_000 / total["predicted_ms"], rel=0.01)
    assert (after["treadle_workers ready"], after["treadle_slots"], after["treadle_ready"]) == (1, 4, 1)
    manual = (Path(__file__).parents[3] / "docs/operations.md").read_text()
    served = {
        family.name + "_total" * (family.type == "counter") for family in families if "process_" not in family.name[:8]
    }
    assert set(re.findall(r"`((?:treadle_|llamacpp:)\w+)`", manual)) == served
