"""TREADLE_* variables and the --config file."""

import pytest

from tests.support.command_lines import refusal_of, settings_of
from treadle.daemon.settings.declaration import declared_settings
from treadle.daemon.settings.flags.serve import ServeFlags
from treadle.daemon.settings.sources.config_file import read_config_file
from treadle.daemon.settings.sources.variables import read_variables

CONFIG = """\
# The café's server
version = 1
model = "/models/a.gguf"
alias = "café"
ctx-size = 4096
in_process = true
context-shift = false
temp = 0.5
tensor-split = [3, 1]
samplers = ["top_k", "temperature"]
ropeconfig = [0.5, 20000]
cors-origin = ["https://a.example", "https://b.example"]
reasoning = false
negative-prompt = '''one
two'''

[chat-template-kwargs]
style = "terse"
"""
FLAGS = """-m /models/a.gguf -a café -c 4096 --in-process --temp 0.5 -ts 3,1 --samplers kt --ropeconfig 0.5 20000
--cors-origins https://a.example,https://b.example -rea off --negative-prompt 'one\ntwo'
--chat-template-kwargs '{"style": "terse"}'"""


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8", newline="\n"):
        (tmp_path / "t.toml").write_text(text, encoding, newline=newline)
        return f"--config {tmp_path}/t.toml"

    return write


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_says_what_flags_say_however_it_was_saved(config, encoding, newline):
    assert settings_of(config(CONFIG, encoding, newline)) == settings_of(FLAGS)


@pytest.mark.parametrize("text", ["", "# nothing yet", 'version = "1"\nport = "8080"'])
def test_a_file_may_be_empty_or_quote_its_numbers(config, text):
    assert settings_of(f"-m a {config(text)}") == settings_of("-m a")


def test_variables_say_what_flags_say():
    assert settings_of(
        TREADLE_MODEL="/models/a.gguf\r",
        TREADLE_ALIAS="café",
        TREADLE_CTX_SIZE="4096",
        TREADLE_IN_PROCESS="1",
        TREADLE_TEMP="0.5",
        TREADLE_TENSOR_SPLIT="3,1",
        TREADLE_SAMPLERS="top_k;temperature",
        TREADLE_ROPECONFIG="0.5 20000",
        TREADLE_CORS_ORIGIN='["https://a.example", "https://b.example"]',
        TREADLE_REASONING="off",
        TREADLE_NEGATIVE_PROMPT="one\ntwo",
        TREADLE_CHAT_TEMPLATE_KWARGS='{"style": "terse"}',
        TREADLE_HOST="",
    ) == settings_of(FLAGS)


def test_every_flag_is_a_variable_and_a_key(tmp_path):
    settings = [setting for setting in declared_settings(ServeFlags) if setting.name != "--config"]
    values = {setting.name[2:]: [1, 1] if setting.value_count == 2 else 1 for setting in settings}
    (tmp_path / "t").write_text("".join(f"{key} = {value}\n" for key, value in values.items()))
    variables = {f"TREADLE_{key.upper().replace('-', '_')}": str(value).strip("[]") for key, value in values.items()}
    for source in (read_config_file(settings, str(tmp_path / "t")).values, read_variables(settings, variables)):
        assert {given.setting for given in source if given.value} == set(settings)


def test_a_flag_beats_a_variable_which_beats_the_file(config):
    line = config('model = "/a"\nport = 1\nworkers = 1\nparallel = 1\nin-process = true\nallowed-host = ["a", "b"]')
    variables = {"TREADLE_CONFIG": line.split()[1], "TREADLE_PORT": "2", "TREADLE_WORKERS": "2"}
    settings = settings_of("--port 3 --allowed-host c", **variables)
    assert (settings.port, settings.workers, settings.slots, settings.access.hosts) == (3, 2, 1, ("c",))
    assert settings.in_process
    assert not settings_of(line, TREADLE_IN_PROCESS="false").in_process
    assert not settings_of(f"{line} --no-in-process", TREADLE_IN_PROCESS="true").in_process


def test_another_way_to_say_a_thing_beats_it_too(config):
    settings = settings_of(
        config('hf-repo = "me/model"\nhf-file = "a.gguf"\nrope-scale = 4') + " -m b --rope-freq-scale 1"
    )
    assert (settings.model, settings.hf_repo, settings.rope.freq_scale) == ("b", None, 1)
    assert settings_of("-hff b.gguf", TREADLE_HF_REPO="me/model").hf_repo == "me/model:b.gguf"


def test_paths_in_a_file_start_from_its_folder(config, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    settings = settings_of(config('model = "models/a.gguf"\nchat-template-file = "chat.jinja"'))
    assert (settings.model, settings.chat_template) == (f"{tmp_path}/models/a.gguf", "{{ messages }}")


def test_variables_with_other_purposes_are_passed_over():
    injected = {
        "TREADLE_PORT": "tcp://10.0.0.11:8080",
        "TREADLE_SERVICE_HOST": "10.0.0.11",
        "TREADLE_SERVICE_PORT": "8080",
        "TREADLE_SERVICE_PORT_HTTP": "8080",
        "TREADLE_PORT_8080_TCP": "tcp://10.0.0.11:8080",
        "TREADLE_PORT_8080_TCP_ADDR": "10.0.0.11",
        "TREADLE_HEAD_SVC_PORT": "tcp://10.0.0.12:6379",
        "TREADLE_HEAD_SVC_SERVICE_HOST": "10.0.0.12",
        "TREADLE_CACHE": "/cache",
        "TREADLE_TEST_DEVICES": "cpu",
    }
    assert settings_of("-m a", **injected) == settings_of("-m a")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("CTX_SIZ", "1", "TREADLE_CTX_SIZ is not a setting. Did you mean TREADLE_CTX_SIZE?"),
        ("CAHCE", "/c", "Did you mean TREADLE_CACHE?"),
        ("API_KEY", ",", "Invalid value for TREADLE_API_KEY"),
        ("PORT", "99999", "Invalid value for TREADLE_PORT"),
        ("TOP_P", "much", "Invalid value for TREADLE_TOP_P"),
        ("GPU_LAYERS", "most", "Invalid value for TREADLE_GPU_LAYERS"),
        ("IN_PROCESS", "perhaps", "TREADLE_IN_PROCESS: it is true or false"),
        ("DEVICE", "cpu", "(--device is from TREADLE_DEVICE)"),
    ],
)
def test_a_bad_variable_is_named(name, value, words):
    assert words in refusal_of("-m a -ts 1", **{f"TREADLE_{name}": value})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("paralel = 2", "paralel in FILE is not a setting. Did you mean parallel?"),
        ("port = 1.5", "Invalid value for port in FILE"),
        ("port = true", "port in FILE: it takes one number"),
        ("alias = ['a', 'b']", "alias in FILE: it takes one string, not a list"),
        ("cache_type_k = 'q1'", "Invalid value for cache_type_k in FILE"),
        ("ropeconfig = 2", "2 values"),
        ("temp = 1\ntemperature = 1", "the same setting"),
        ("[server]\nport = 1", "[server] in FILE is not a setting"),
        ("config = 'other.toml'", "config in FILE is not a setting"),
        ("control-vector = 'x'", "control vectors"),
        ("version = 2", "FILE has version 2"),
        ("port = 1\nhost = localhost", "line 2"),
        ("a = " + "[" * 5000, "FILE is not TOML"),
        ("api-key = 'k'\nport =\u00a01", "(at line 2, column 7): the line has the character U+00A0 NO-BREAK SPACE"),
        ("alias = \u2018a\u2019", "U+2018 LEFT SINGLE QUOTATION MARK"),
        ("ctx\u2013size = 1", "U+2013 EN DASH"),
        ('{"port": 1}', "FILE is JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_named_with_its_key(config, text, words):
    line = config(text)
    assert words.replace("FILE", line.split()[1]) in refusal_of(f"-m a {line}")


@pytest.mark.parametrize("flag", ["--chat-template-file", "--json-schema-file"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('```json\n{"chat_template": "{{ a }}"}\n```', "line 1, column 1): the line is a Markdown fence"),
        ('// saved today\n{"chat_template": "{{ a }}"}', "JSON has no comments"),
        ('{\n"chat_template": "{{ a }}",\n}', "trailing comma"),
        ('{\n"chat_template":\u00a0"{{ a }}"}', "line 2, column 17): the line has the character U+00A0"),
        ('{"chat_template": "{{ a }}', "Unterminated string"),
    ],
)
def test_a_json_file_that_was_pasted_or_cut_is_refused_with_the_cause(tmp_path, flag, text, words):
    (tmp_path / "f").write_text(text, "utf-8")
    refusal = refusal_of(f"-m a {flag} {tmp_path}/f")
    assert f"{flag}: {tmp_path}/f is not valid JSON" in refusal and words in refusal


def test_a_template_that_writes_json_is_still_jinja(tmp_path):
    (tmp_path / "f").write_text(text := '{"turns": {{ messages | tojson }}, "chat_template": 1}')
    assert settings_of(f"-m a --chat-template-file {tmp_path}/f").chat_template == text


def test_a_fault_in_a_schemas_file_is_laid_to_the_flag_that_named_it(tmp_path):
    (tmp_path / "f").write_text('{"type": "OBJECT"}')
    assert "for --json-schema-file: " in refusal_of(f"-m a --json-schema-file {tmp_path}/f")
