"""Usage, quotas and `treadle keys`, with a real daemon."""

import csv
import io
import json
import signal
import sqlite3
import subprocess
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime

import pytest

from tests.support.server import TREADLE, eventually, serving
from treadle.daemon.accounting.account import RateLimitError
from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.tenants.key_editing import add_key, revoke_key
from treadle.daemon.tenants.key_file import KeyDigest, KeyPolicy, read_keys
from treadle.daemon.tenants.tenant import Tenant
from treadle.daemon.usage import book
from treadle.daemon.usage.book import UsageBook
from treadle.daemon.usage.database import UsageCounts, read_usage

CALL = {"prompt": "Once upon a time " * 8, "ignore_eos": True, "max_tokens": 7}
FORMULA = '=HYPERLINK("x"),\n\x1b[2J é'


def treadle(*words, status=0):
    done = subprocess.run([*TREADLE, *map(str, words)], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    return done.stdout if status == 0 else done.stderr


def tenant(**limits):
    return Tenant("ann", KeyPolicy("ann", **limits), Ledger())


@pytest.mark.tier2
def test_keys_quotas_and_usage_through_a_restart_and_a_kill(tiny_file, tmp_path):
    keys, usage_file = tmp_path / "keys", tmp_path / "state/usage.db"
    keys.write_text("# the team\nsesame-old\n")

    def add(name, *flags):
        return treadle("keys", "add", name, "--api-key-file", keys, *flags).strip()

    def rows(by):
        return json.loads(treadle("usage", "--usage-file", usage_file, "--by", by, "--format", "json"))["rows"]

    root, ann, past = add("root", "--admin"), add("ann", "--tokens-per-day", 50), add("past", "--expires", "2020-01-01")
    assert "# the team" in keys.read_text() and not any(
        key in keys.read_text() for key in (root, ann, past, "sesame-old")
    )
    flags = "-m", tiny_file, "-a", "tiny", "--in-process", "-t", 1, "--api-key-file", keys, "--embeddings"
    flags += "--keep-usage", "--usage-file", usage_file
    expected = Counter()

    def call(client, path="/v1/completions", **fields):
        usage = client.ask(path, CALL | fields)["usage"]
        cached_tokens = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        expected.update(calls=1, prompt_tokens=usage["prompt_tokens"], cached_tokens=cached_tokens)
        expected.update(generated_tokens=usage.get("completion_tokens", 0))

    with serving(*flags) as server:
        call(server.with_key("sesame-old"), n=3)
        call(server.with_key(root), prompt=["one", "two"], user=FORMULA)
        call(server.with_key(root), "/v1/embeddings", input=["a", "b c"])
        call(server.with_key(root), prompt=CALL["prompt"] * 9)
        call(server.with_key(root), prompt=CALL["prompt"] * 9)
        call(server.with_key(root), prompt=CALL["prompt"] * 11, n=4)
        call(server.with_key(ann), max_tokens=50)
        assert "has expired" in server.with_key(past).post("/v1/completions", CALL).json["error"]["message"]
        assert server.stop() == 0
    assert rows("model") == [{"model": "tiny", **expected}] and expected["cached_tokens"]
    assert usage_file.stat().st_mode & 0o077 == 0

    with serving(*flags) as server:
        refused = server.with_key(ann).post("/v1/completions", CALL)
        assert (refused.status, "50 tokens a day" in refused.json["error"]["message"]) == (429, True)
        assert server.with_key(ann).post("/tokenize", {"content": "a"}).status == 200
        admin = server.with_key(root)
        call(admin)
        assert admin.get("/usage?by=model").json["rows"] == [{"model": "tiny", **expected}]
        assert [admin.get(f"/usage?{query}").status for query in ("by=x", "since=x", "format=x")] == [400] * 3
        treadle("keys", "revoke", "key-1", "--api-key-file", keys)
        eventually(lambda: server.with_key("sesame-old").get("/props").status == 401)
        call(admin)
        eventually(lambda: read_usage(usage_file, ["model"])["tiny",].calls == expected["calls"])
        server.stop(signal.SIGKILL)
    assert rows("model") == [{"model": "tiny", **expected}]

    text = treadle("usage", "--usage-file", usage_file, "--by", "user", "--format", "csv")
    assert [row[0] for row in csv.reader(io.StringIO(text[1:]))] == ["user", "", '\'=HYPERLINK("x"),\\n\\x1b[2J é']
    assert "\x1b" not in treadle("usage", "--usage-file", usage_file, "--by", "user")
    assert "ann: 50 tokens a day" in treadle("keys", "list", "--api-key-file", keys)


def test_a_faulty_edit_leaves_the_key_file_as_it_was(tmp_path):
    text = 'version = 1\n[keys.ann]\nkey = "sesame-ann"  # hers\n'
    (keys := tmp_path / "keys").write_text(text)
    for words, cause in ((("add", "ann"), "already"), (("add", "a:b"), "the name must"), (("revoke", "bo"), "no key")):
        assert cause in treadle("keys", *words, "--api-key-file", keys, status=1)
    assert (keys.read_text(), list(tmp_path.iterdir())) == (text, [keys])


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ('version = 1\n# Ann\n[keys.a]\nkey = [\n"sesame-a",\n]\n\n# Bo\n[keys.b]\nkey = "sesame-b"\n', "a"),
        ('version = 1\nkeys.a.key = "sesame-a"\nkeys.a.admin = true\n# Bo\nkeys.b.key = "sesame-b"', "a"),
        ('version = 1\n# Bo\nkeys = { a = { key = "sesame-a" }, b = { key = "sesame-b" } }', "a"),
        ("# Ann\nsesame-a\n# Bo\nsesame-b\n", "key-1"),
    ],
)
def test_any_form_of_key_file_is_edited_and_a_comment_stays_with_its_key(tmp_path, text, first):
    (keys := tmp_path / "keys").write_text(text)
    new_key = add_key(keys, "José G", {"admin": True})
    assert revoke_key(keys, first) == 2
    assert set(map(KeyDigest.of, read_keys(str(keys)))) == set(map(KeyDigest.of, ["sesame-b", new_key]))
    assert ("# Bo" in keys.read_text(), "# Ann" in keys.read_text()) == (True, False)


async def test_usage_that_cannot_be_written_is_kept_until_it_can_be(tmp_path, caplog):
    (path := tmp_path / "usage.db").symlink_to("/dev/full")
    usage = UsageBook(path)
    for _ in range(2):
        usage.record(tenant(), "", "m", UsageCounts(1, 2, 0, 3))
        await usage.save()
    assert caplog.text.count("kept only in memory") == 1
    path.unlink()
    await usage.save()
    assert read_usage(path, ["key"]) == {("ann",): (2, 4, 0, 6)}


@pytest.mark.parametrize("statement", ["PRAGMA user_version = 2", "CREATE TABLE other (a)"])
async def test_a_later_versions_file_or_another_programs_is_left_alone(tmp_path, statement):
    with closing(sqlite3.connect(path := tmp_path / "usage.db")) as database:
        database.execute(statement)
    before = path.read_bytes()
    usage = UsageBook(path)
    usage.record(tenant(), "", "m", UsageCounts(1))
    await usage.save()
    assert path.read_bytes() == before


def test_a_days_quota_returns_at_midnight_and_a_months_on_the_first():
    now = datetime(2030, 1, 30, 23, tzinfo=UTC)
    usage, ann = UsageBook(None, clock=lambda: now), tenant(tokens_per_day=10, tokens_per_month=20)
    for day, unit, hours in ((30, "day", 1), (31, "month", 1)):
        now = now.replace(day=day)
        usage.check_quota(ann)
        usage.record(ann, "", "m", UsageCounts(1, 4, 0, 6))
        with pytest.raises(RateLimitError, match=f"a {unit}") as refusal:
            usage.check_quota(ann)
        assert refusal.value.retry_seconds == 3600 * hours
    now = datetime(2030, 2, 1, tzinfo=UTC)
    usage.check_quota(ann)


async def test_a_client_cannot_make_rows_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(book, "MAX_ROWS_PER_KEY_A_DAY", 2)
    usage = UsageBook(path := tmp_path / "usage.db")
    for user in "abcde":
        usage.record(tenant(), user, "m", UsageCounts(1))
    await usage.save()
    assert {user: counts.calls for (user,), counts in read_usage(path, ["user"]).items()} == {
        "a": 1,
        "b": 1,
        "(others)": 3,
    }
