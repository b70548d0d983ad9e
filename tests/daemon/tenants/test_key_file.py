"""The key file, a tenant's limits, and the keyring, with no server."""

import errno
import json
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.command_lines import refusal_of, serve_command, settings_of
from treadle.daemon.server import credentials
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.tenants.key_file import KeyPolicy, read_keys
from treadle.daemon.tenants.keyring import Keyring
from treadle.workers.protocol.errors import InputError

RICH = """# Café's keys
version = 1
[keys.alice]
key = ["old, secret", "new"]
max-concurrent = "4"
tokens_per_minute = 60_000
[keys."ops@example.com"]
key = "root"
admin = true
"""


def read(folder, text, encoding="utf-8", newline="\n"):
    (folder / "keys").write_text(text, encoding, newline=newline)
    return read_keys(str(folder / "keys"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_both_forms_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    plain = "# café\n\n sk-one \nYWJj+/==\n#sk-old\nkey3"
    assert read(tmp_path, plain, encoding, newline) == dict.fromkeys(["sk-one", "YWJj+/==", "key3"], KeyPolicy())
    alice = KeyPolicy("alice", False, 4, 60_000)
    expected = {"old, secret": alice, "new": alice, "root": KeyPolicy("ops@example.com", True)}
    assert read(tmp_path, RICH, encoding, newline) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no key"),
        ("# secret\n\n", "holds no key"),
        ("version = 1", "holds no key"),
        ("a\nsecret # mine", "line 2 has a space"),
        ("secret,other", "line 1 has a space, comma"),
        ('{"keys": ["secret"]}', "line 1"),
        ("secreté", "printable ASCII"),
        ("keys:\n- secret", "nor valid TOML"),
        ("[keys.a]\nkey=secret", "at line 2"),
        ("version=1\n[keys.secret]\n[keys.secret]", "at line 3"),
        ('[keys.a]\nkey="secret"', "version = 1"),
        ('version=3\n[keys.a]\nkey="secret"', "version = 1"),
        ('version=1\n[keys.a]\nkey="secret"\nexpires=2030-01-01', "needs version = 2"),
        ('version=2\n[keys.a]\nkey-sha256="secret"', "64 hexadecimal"),
        ('version=1\nsecret="a"', "[keys.NAME]"),
        ('version=1\n[[keys]]\nkey="secret"', "[keys.NAME]"),
        ("version=1\n[keys.secret]", "at line 2, key must be"),
        ('version=1\n[keys.secret]\nkey="secret"', "or a name"),
        ('version=1\n[keys.a]\nkey=""', "key must be"),
        ('version=1\n[keys."key#1"]\nkey="secret"', "the name must be"),
        ('version=1\n[keys.a]\nkey="k"\nsecret=1', "the only fields"),
        ('version=1\n[keys.a]\nkey="secret"\nadmin="false"', "true or false"),
        ('version=1\n[keys.a]\nkey="secret"\nmax-concurrent=0', "max-concurrent must be"),
        ('version=1\n[keys.a]\nkey="secret"\ntokens-per-minute=true', "tokens-per-minute must be"),
        ('version=1\n[keys.a]\nkey="secret"\n[keys.b]\nkey="secret"', "at line 5, its key is also"),
        (
            'version=1\n[keys.a]\nkey=\u00a0"secret"',
            "(at line 3, column 5): the line has the character U+00A0 NO-BREAK",
        ),
        ("version=1\n[keys.a]\nkey=\u201csecret\u201d", "U+201C LEFT DOUBLE QUOTATION MARK"),
        ('version=1\n[keys.a]\nkey="secret\u201d', "at line 3, where it ends): the line has the character U+201D"),
        ('version=1\n[keys.secret García]\nkey="k"', "needs quotes"),
        ('version=1\n[keys."a\\nsecret"]\nkey="k"', "at line 2, the name must be"),
        ('version=1\n[keys."ip:secret"]\nkey="k"', "the name must be"),
        ('version=1\n[keys."secret "]\nkey="k"', "the name must be"),
        ('version=1\n[keys."a\u00a0secret"]\nkey="k"', "U+00A0"),
        ("sk-one\nsecret\u2013two", "line 2 is not a key"),
        ('```toml\nversion=1\n[keys.a]\nkey="secret"\n```', "(at line 1, column 1): the line is a Markdown fence"),
        ('version=1\n# a=\n[keys.a]\nkey=[\n"k=",\n"l="\n]\n\nmax_concurrent=0\nadmin=true', "at line 9, max-conc"),
        ('version=1\n[keys]\na={key="k"}\n"b@c"={key="secret", admin=1}\nd={key="l"}', "at line 4, admin must"),
        ('version=1\n[keys.a]\nkey="k"\n\n[secret]\n[keys.b]', "at line 5, after its version"),
    ],
)
def test_a_faulty_file_is_refused_without_being_quoted(tmp_path, text, words):
    with pytest.raises(InputError) as caught:
        read(tmp_path, text)
    message = str(caught.value).replace(str(tmp_path), "")
    assert words in message
    assert "secret" not in message


@pytest.mark.parametrize(
    "line",
    [
        *("api_key", "API-KEYS", "key", "token", "OPENAI_API_KEY", "staff:"),
        *("---", "```", "null", "None", "${KEY}", "$API_KEY", "{{key}}", "<your-key>"),
    ],
)
def test_a_heading_or_a_placeholder_is_refused_by_its_line(tmp_path, line):
    with pytest.raises(InputError, match="line 1 is a heading or a placeholder, not a key: delete it"):
        read(tmp_path, f"{line}\nsk-one")
    with pytest.raises(InputError, match="line 3 is a heading"):
        read(tmp_path, f"sk-one\n\n{line}")


@pytest.mark.parametrize(
    "fault",
    [
        "[keys.b]\nkey = 'k'\nmax_concurrent = 0 # HERE",
        "[keys.b]\nkey = [ # HERE\n  'k',\n  'null',\n]",
        "[ keys . 'b' ] # HERE\nadmin = true",
        "[keys]\nc.key = 'k'\nb.key = 'l'\nb.admin = 'yes' # HERE",
        "[keys]\nb = { key = 'k', colour = 1 } # HERE",
        "[keys.b]\nkey = 'k'\n[keys.b.c] # HERE\nkey = 'l'",
        "[other] # HERE",
    ],
)
def test_a_fault_is_named_by_its_line_whatever_comes_before_it(tmp_path, fault):
    before = '''# it's [keys.b]\nversion = 1\n\n[keys.a]\nkey = [\n  "[x#\\"", # ]\n  """\n[keys.b]""",\n]\n'''
    text = before + fault
    number = text[: text.index("HERE")].count("\n") + 1
    with pytest.raises(InputError, match=f"at line {number},"):
        read(tmp_path, text)


@pytest.mark.parametrize("name", ["José García", "Jose\u0301", "O'Brien", "अनिल कुमार", "ops+night@example.com"])
def test_a_tenant_may_have_a_persons_name(tmp_path, name):
    assert read(tmp_path, f'version = 1\n[keys."{name}"]\nkey = "k"') == {"k": KeyPolicy(name)}


@pytest.mark.parametrize("key", ['"${ALICE_KEY}"', '["sk-one", "null"]'])
def test_a_placeholder_in_a_table_is_refused(tmp_path, key):
    with pytest.raises(InputError, match="a key is a placeholder"):
        read(tmp_path, f"version = 1\n[keys.alice]\nkey = {key}")


async def look_at_files(held):
    """Twice, since a change counts only once it has settled."""
    for watched in held._watched * 2:
        await watched.poll()


LIST = "old\nnew\nroot\n"
TYPO = RICH.replace("max-concurrent", "max-concurent")


@pytest.mark.parametrize(
    ("before", "after", "admitted", "admins"),
    [
        (LIST, "", "", ""),
        (LIST, "# old\n#new\n", "", ""),
        (LIST, None, "", ""),
        (LIST, "new\nroot # mine\nadded\n", "new", ""),
        (LIST, "older\nnew\ntwo words\n", "new", ""),
        (RICH, "version = 1", "", ""),
        (RICH, TYPO, "new root", "root"),
        (RICH, TYPO.replace('"new"', '"added"'), "root", "root"),
        (RICH, TYPO.replace('key = "root"', '# key = "root"'), "new", ""),
        (RICH, TYPO.replace('key = "root"', 'key = "added"  # was key = "root"'), "new", ""),
        (RICH, TYPO.replace('key = "root"', 'old-key = "root"'), "new", ""),
        (RICH, TYPO.replace("admin = true", "admin = false"), "new root", ""),
        (RICH, TYPO.replace("[keys.alice]", "[keys.alice]\nadmin = true"), "new root", "root"),
        (RICH, RICH.replace('", "new"]', '",\n  "new",\n').replace('"root"', "root"), "new", ""),
    ],
    ids=range(14),
)
async def test_a_changed_file_keeps_only_the_old_rights_that_still_stand(tmp_path, before, after, admitted, admins):
    (path := tmp_path / "keys").write_text(before)
    held = credentials.Credentials(ServeSettings(api_key_file=str(path)))
    path.unlink()
    if after is not None:
        path.write_text(after)
    await look_at_files(held)
    keyring = held.keyring
    found = {key: keyring.find(key) for key in ("old", "new", "root", "added") if keyring.find(key)}
    assert list(found) == admitted.split()
    assert [key for key, tenant in found.items() if tenant.policy.is_admin] == admins.split()
    assert keyring.identify([], "127.0.0.1") is keyring.unauthenticated
    assert keyring.is_stale


async def test_a_file_that_could_not_be_read_is_tried_again_without_another_change(tmp_path):
    (path := tmp_path / "keys").write_text("old")
    held = credentials.Credentials(ServeSettings(api_key_file=str(path)))
    path.write_text("newer")
    with patch.object(Path, "open", side_effect=OSError(errno.EMFILE, "too many open files")):
        await look_at_files(held)
    assert not held.keyring.find("old")
    await look_at_files(held)
    assert held.keyring.find("newer")
    assert not held.keyring.is_stale


def test_a_toml_file_that_is_cut_short_anywhere_yields_no_key_of_its_own_words(tmp_path):
    for end in range(len(RICH)):
        try:
            keys = read(tmp_path, RICH[:end])
        except InputError:
            continue
        assert keys.keys() <= {"old, secret", "new", "root"}


def test_keys_stay_out_of_the_options_repr_and_a_bad_configs_error(tmp_path):
    options = settings_of("-m a --api-key secret1,secret2", TREADLE_ADMIN_KEY="secret3")
    assert (options.api_keys, options.admin_keys) == (("secret1", "secret2"), ("secret3",))
    assert "secret" not in repr(options)
    (tmp_path / "c").write_text("api-key = [\nsecret]")
    assert "secret" not in refusal_of(f"-m a --config {tmp_path}/c")


def test_a_reload_keeps_each_tenant_and_never_passes_one_to_a_new_key():
    keyring = Keyring(["flag"], ["root"])
    keyring.load({"a": KeyPolicy(), "b": KeyPolicy(), "c": KeyPolicy("carol"), "root": KeyPolicy("other")})
    before = {key: keyring.find(key) for key in ("flag", "a", "b", "c")}
    assert keyring.find("root").policy.is_admin
    keyring.load({"new": KeyPolicy(), "b": KeyPolicy(), "c2": KeyPolicy("carol", max_concurrent=1)})
    assert [keyring.find(key) for key in ("a", "c", "", "fla")] == [None] * 4
    assert [keyring.find(key) for key in ("flag", "b", "c2")] == [before["flag"], before["b"], before["c"]]
    assert before["c"].policy.max_concurrent == 1
    assert keyring.find("new").name not in [tenant.name for tenant in before.values()]


@pytest.mark.parametrize(
    "flags", ["--log-format json --control-vector x", "--log-jsonl --port x", "--log_format=json --ssl-key-file k"]
)
def test_a_complaint_about_a_flag_is_json_too(flags, capsys):
    assert serve_command().main(["-m", "a", *flags.split()], standalone_mode=False) == 2
    assert json.loads(capsys.readouterr().err)["level"] == "error"


@pytest.mark.parametrize("demoted", ["first", "second"])
def test_a_faulty_file_that_demotes_one_of_a_tenants_keys_leaves_that_key_no_admin(demoted):
    keyring, admin = Keyring(), KeyPolicy(name="ops", is_admin=True)
    keyring.load({"first": admin, "second": admin})
    keyring.keep_only({"first": admin, "second": admin} | {demoted: KeyPolicy()})
    assert not keyring.find(demoted).policy.is_admin
