"""Command lines that were written for llama-server and KoboldCpp."""

import json
import re
from pathlib import Path

import pytest

from tests.support.command_lines import refusal_of, settings_of
from treadle.daemon.settings.declaration import declared_settings
from treadle.daemon.settings.flags.serve import ServeFlags
from treadle.daemon.settings.request_defaults import RequestDefaults
from treadle.daemon.settings.sources.command_line import settings_by_flag
from treadle.daemon.settings.sources.peer_flags import KOBOLDCPP, LLAMA_SERVER, peer_flags

DOCS = Path(__file__).parents[4] / "docs"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-c 8192 -ngl 99 -fa on --jinja -np 4 -cb", "-c 8192 -ngl 99 -np 4"),
        ("-fa -c 0 --no-mmap --mlock -ub 512 -b 2048 --flash-attn", "-b 2048"),
        ("--flash-attn=auto --ctx_size=512 --min_p 0.01 -t4", "-c 512 --min-p 0.01 -t 4"),
        ("-ot '.ffn_.*_exps.=CPU' --prio 3 --threads -1 --seed 3407 -ncffn 2", "-ot .ffn_.*_exps.=CPU --seed 3407"),
        ("--embeddings --pooling mean --embd-normalize 2 --metrics -to 600", "--pooling mean"),
        ("--spec-draft-p-min 0.5 --spec-draft-ngl 2 --spec-default --port 1", "--port 1"),
        ("--reasoning-budget 0", """--chat-template-kwargs '{"enable_thinking": false}'"""),
        ("--reasoning-budget -1 --reasoning-effort high", """--chat-template-kwargs '{"reasoning_effort": "high"}'"""),
        ("-sm none -mg 0 -fitt 1024", "--workers 1 --gpu-reserve 1GiB"),
        ("-sm row -ts 1,1 --log-colors --cache-reuse 256", "-ts 1,1"),
        ("-dev none -a first,second -n -1", "--device cpu -a first,second"),
        ("--gpulayers 33 --contextsize 4096 --multiuser --blasbatchsize 512", "-ngl 33 --request-ctx 4096 -b 512"),
        ("--password a,b --ssl c.pem k.pem", """--api-key '"a,b"' --ssl-key-file k.pem --ssl-cert-file c.pem"""),
        ("--api-key a,b --api-key c -v", "--api-key 'a, b, c' --log-level debug"),
        ("--multiuser 5 --usecpu --flashattention --noshift", "--device cpu"),
    ],
)
def test_a_peers_command_line_means_the_same_as_ours(theirs, ours):
    assert settings_of(f"-m a.gguf {theirs}") == settings_of(f"-m a.gguf {ours}")


def test_each_ignored_flag_is_named_with_its_reason(capsys):
    settings_of("-m a.gguf --mlock -fa off --no-mmap --keep 9", LLAMA_ARG_JINJA="1")
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(":")[1] for line in lines] == [
        " ignoring --mlock, --no-mmap",
        " ignoring -fa",
        " ignoring LLAMA_ARG_JINJA",
        " --keep has no effect without --context-shift.",
    ]


def test_a_value_that_looks_like_a_flag_stays_a_value(capsys):
    settings = settings_of("-m --lora -a -fa --negative-prompt --top_k")
    assert (settings.model, settings.alias, settings.request_defaults.sampling.negative_prompt) == (
        "--lora",
        "-fa",
        "--top_k",
    )
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--control-vector x.gguf", "--control-vector is not supported: control vectors"),
        ("--mmproj-url x.gguf", "download the file"),
        ("--api-key one, secret", "a word follows no flag"),
        ("--admin-key 'secret\u00e9'", "printable ASCII"),
        ("--api-key '\"secret'", "quote"),
        ("--api-key ''", "--api-key: a key is 1 to"),
        ("--api-key-file ''", "--api-key-file: it is empty"),
        ("--log-format xml", "plain or json"),
        ("--log-format text", "give plain"),
        ("--log-level loud", "debug, info"),
        ("--ssl-cert-file c.pem", "TLS"),
        ("--drain-timeout nan", "--drain-timeout"),
        ("-mg 1", "CUDA_VISIBLE_DEVICES"),
        ("--pooling max", "last or rank"),
        ("--reranking --pooling mean", "--pooling rank"),
        ("--reasoning-format xml", "deepseek-legacy"),
        ("--chat-template-kwargs [1]", "--chat-template-kwargs: it must be a JSON object"),
        ("--chat-template madeup", "chatml"),
        ("--chat-template chatml --chat-template-file t", "either"),
        ("--hf-file x.gguf", "needs -hf"),
        ("-mx 1", "there is no flag -mx"),
        ("--flash-atn", "Did you mean --flash-attn?"),
        ("-fa maybe", "'maybe' follows no flag"),
        ("--jinja=1", "does not take"),
        ("-ub", "-ub needs a value"),
        ("--gpulayers", "--gpulayers needs a value"),
        ("--cors-origin example.com", "https://example.com"),
        ("--cors-origin https://example.com/chat", "no path"),
        ("--allowed-host https://example.com", "host name"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(flags, words):
    complaint = refusal_of(f"-m a.gguf {flags}")
    assert words in complaint
    assert "secret" not in complaint


def test_reply_flags_become_defaults_only_when_given():
    assert settings_of("-m a.gguf").request_defaults == RequestDefaults()
    flags = """-n 0 --pooling last --reasoning-format none -rea on --chat-template-kwargs '{"a": [1]}'"""
    assert settings_of(f"-m a.gguf {flags}").request_defaults == RequestDefaults(
        max_tokens=0,
        serves_embeddings=True,
        pooling="last",
        reasoning_format="none",
        template_variables={"a": [1], "enable_thinking": True},
    )


def test_a_file_of_a_repository_replaces_its_quantisation():
    assert settings_of("-hfr me/model:Q8_0 -hff small.gguf").hf_repo == "me/model:small.gguf"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("wrap", [str, lambda source: json.dumps({"chat_template": source}, indent=1)])
def test_a_template_file_reads_the_same_however_it_was_saved(tmp_path, encoding, wrap):
    source = "{% for message in messages %}\nRéponse: {{ message.content }}\n{% endfor %}"
    (tmp_path / "t").write_text(wrap(source), encoding, newline="\r\n")
    assert settings_of(f"-m a.gguf --chat-template-file {tmp_path}/t").chat_template == source


def test_no_flag_is_both_ours_and_in_the_table():
    own_flags = set(settings_by_flag(declared_settings(ServeFlags)))
    assert own_flags.isdisjoint(spelling for peer in peer_flags() for spelling in peer.spellings)


def test_the_migration_page_holds_the_table():
    rows = re.findall(r"^\| (`.*`) \| (read as|ignored|refused) \| (.*) \|$", (DOCS / "migration.md").read_text(), re.M)
    shown = [(re.findall(r"--?[a-zA-Z][\w*-]*", flags), verdict, why.replace("`", "")) for flags, verdict, why in rows]
    assert shown == [
        ([flag for peer in peer_flags([row]) for flag in peer.spellings], row[0], row[2].format("N", "N"))
        for row in LLAMA_SERVER + KOBOLDCPP
    ]


def test_every_flag_outside_the_samplers_and_rope_is_in_the_manual():
    shown = set(re.findall(r"--?[a-z][\w-]*", (DOCS / "serve.md").read_text()))
    elsewhere = ("Sampling defaults", "Speculative decoding", "RoPE", "Several models", "Images")
    assert {
        flag
        for setting in declared_settings(ServeFlags)
        if setting.info.panel not in elsewhere
        for flag in setting.flags
    } <= shown
