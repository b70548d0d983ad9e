"""llama-server's environment variables. Their names and flags are from its common/arg.cpp."""

import pytest

from tests.support.command_lines import refusal_of, settings_of


@pytest.mark.parametrize(
    ("variables", "flags"),
    [
        ("LLAMA_API_KEY=secret,other", "--api-key secret,other"),
        ("LLAMA_ARG_API_KEY_FILE=keys", "--api-key-file keys"),
        ("LLAMA_ARG_SSL_CERT_FILE=c LLAMA_ARG_SSL_KEY_FILE=k", "--ssl-cert-file c --ssl-key-file k"),
        ("LLAMA_ARG_ENDPOINT_SLOTS=0", "--no-slots"),
        ("LLAMA_ARG_ENDPOINT_SLOTS=1 LLAMA_ARG_NO_ENDPOINT_SLOTS=", "--no-slots"),
        ("LLAMA_ARG_UI=disabled", "--no-ui"),
        ("LLAMA_ARG_NO_WEBUI=1", "--no-ui"),
        ("LLAMA_ARG_CHAT_TEMPLATE=llama3", "--chat-template llama3"),
        ("LLAMA_ARG_HOST=::1 LLAMA_ARG_NO_HOST=1 LLAMA_ARG_PORT=1", "--host ::1 --port 1"),
        ("LLAMA_ARG_N_PARALLEL=4 LLAMA_ARG_BATCH=64 LLAMA_ARG_UBATCH=32", "-np 4 -b 64"),
        ("LLAMA_ARG_N_GPU_LAYERS=9 LLAMA_ARG_N_PREDICT=-1 LLAMA_ARG_TEMPERATURE=0.5", "-ngl 9 --temp 0.5"),
        ("LLAMA_ARG_CONTEXT_SHIFT=on LLAMA_ARG_THINK=none", "--context-shift --reasoning-format none"),
        ("LLAMA_ARG_THINK_BUDGET=0", "--reasoning-budget 0"),
        ("LLAMA_ARG_SPLIT_MODE=none LLAMA_ARG_FIT_TARGET=1024", "--workers 1 --gpu-reserve 1GiB"),
        ("LLAMA_ARG_FLASH_ATTN=on LLAMA_ARG_JINJA=0 LLAMA_ARG_RERANKING=0 LLAMA_ARG_CTX_SIZE=", ""),
    ],
)
def test_a_variable_acts_as_its_flag_does(variables, flags):
    given = dict(pair.split("=") for pair in variables.split())
    assert settings_of("-m a", **given) == settings_of(f"-m a {flags}")


def test_our_flags_variables_and_file_all_come_first(tmp_path):
    (tmp_path / "c").write_text("parallel = 2")
    theirs = {"LLAMA_ARG_HF_REPO": "me/model", "LLAMA_API_KEY": "theirs", "LLAMA_ARG_N_PARALLEL": "9"}
    settings = settings_of(f"-m a --config {tmp_path}/c", TREADLE_API_KEY="ours", **theirs)
    assert (settings.hf_repo, settings.api_keys, settings.slots) == (None, ("ours",), 2)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("LLAMA_ARG_MMPROJ_URL", "x.gguf", "--mmproj"),
        ("LLAMA_ARG_ENDPOINT_SLOTS", "never", "true or false"),
        ("LLAMA_ARG_PORT", "99999", "Invalid value"),
        ("LLAMA_ARG_API_KY", "secret", "Did you mean --api-key?"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_the_variables_name(name, value, words):
    complaint = refusal_of("-m a", **{name: value})
    assert name in complaint
    assert words in complaint
    assert "secret" not in complaint
