"""`treadle bench` over real sockets, where only lower bounds on time are certain; and its page and manual."""

import asyncio
import io
import re
import shlex
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import psutil
import pytest
import typer

from tests.daemon.loadtest.mock import Mock, reply, report_on
from tests.support.proxy import proxying
from tests.support.server import eventually, free_port, strict_json
from treadle.daemon.cli.commands.bench import bench
from treadle.daemon.loadtest.experiments import measure
from treadle.daemon.loadtest.reporting.console import print_report
from treadle.daemon.loadtest.reporting.html_page import render_html_report
from treadle.daemon.loadtest.settings import Load, Objective, Workload
from treadle.workers.protocol.errors import TreadleError

BENCH = (sys.executable, "-m", "treadle.daemon.cli", "bench")
MANUAL = (Path(__file__).parents[3] / "docs/bench.md").read_text()


@pytest.fixture(scope="module")
def command():
    app = typer.Typer(add_completion=False)
    app.command()(bench)
    return typer.main.get_command(app)


def status_of(command, line):
    return command.main(shlex.split(line), standalone_mode=False)


async def test_more_users_than_a_connection_pool_holds_see_at_least_the_delays():
    def open_once_all_have_come(number, body):
        mock.slots = 150 if number == 149 else 0

    mock = Mock(0.05, 0.01, instead=open_once_all_have_come)
    async with await asyncio.get_running_loop().create_server(mock, "127.0.0.1", 0, backlog=256) as server:
        url = f"127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        run = await measure(url, Load(rate=1, burst=150, requests=150), Workload(output_tokens=(6, 6)))
    assert (run["completed"], run["output_tokens"]) == (150, 900)
    assert run["first_token_ms"]["p50"] >= 49 and run["total_ms"]["p50"] >= 99


def test_our_server_takes_every_kind_of_request_at_its_exact_lengths(command, tiny_server, capsys):
    flags = "--workload mix --users 3 --requests 40 --turns 2 --seed 4 --prompt-tokens 200 --output-tokens 12 --json"
    assert status_of(command, f"--url {tiny_server.url} {flags}") == 0
    (run,) = strict_json(capsys.readouterr().out)["runs"]
    assert (run["requests"], run["errors"], run["wrong_length"]) == (40, 0, 0)
    assert {"chat", "json", "guidance", "roleplay", "shared", "turns"} <= set(run["groups"])
    for name in ("chat", "json", "guidance", "roleplay", "shared"):
        assert run["groups"][name]["prompt_tokens"] == 200 * run["groups"][name]["completed"]


def test_a_missed_objective_and_a_run_of_errors_exit_non_zero(command, tiny_server, capsys):
    line = f"--url {tiny_server.url} --requests 2 --output-tokens 2 --prompt-tokens"
    assert status_of(command, f"{line} 99 --objective first=0.001ms") == 3
    assert "missed the objective" in capsys.readouterr().out
    assert status_of(command, f"{line} 9999") == 1
    assert "http_400" in capsys.readouterr().out
    assert status_of(command, f"{line} 9999 --objective first=1s") == 1


def test_a_page_that_cannot_be_written_is_named_and_the_tables_are_kept(command, tiny_server, capsys):
    with pytest.raises(TreadleError, match="cannot write the report to '/dev/full': No space"):
        status_of(command, f"--url {tiny_server.url} --requests 1 --output-tokens 2 --html /dev/full")
    assert "First token" in capsys.readouterr().out


def test_the_page_is_written_though_stdout_is_closed(command, tiny_server, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", closed := io.StringIO())
    closed.close()
    with pytest.raises(ValueError, match="closed"):
        status_of(command, f"--url {tiny_server.url} --requests 1 --output-tokens 2 --json --html {tmp_path}/r.html")
    assert "First token" in (tmp_path / "r.html").read_text()


def test_a_replay_file_is_neither_overwritten_nor_quietly_cut_short(command, tmp_path):
    (path := tmp_path / "r.jsonl").write_text('{"prompt": "a", "at": 0}')
    for flags, words in ((f"--html {path}", "would overwrite"), ("--requests 2", "has times for 1")):
        with pytest.raises(typer.BadParameter, match=words):
            status_of(command, f"--url 127.0.0.1:{free_port()} --replay {path} {flags}")


def test_a_page_replaces_only_a_page(command, tiny_server, tiny_file, tmp_path):
    (config := tmp_path / "c.toml").write_text("parallel = 2\n")
    with pytest.raises(typer.BadParameter, match="would overwrite"):
        status_of(command, f"-m {tiny_file} --html {config} -- --config {config}")
    for _ in range(2):
        assert status_of(command, f"--url {tiny_server.url} --requests 1 --output-tokens 2 --html {tmp_path}/r") == 0


def test_the_daemons_keys_are_not_sent_to_a_url(command, tiny_server, monkeypatch):
    monkeypatch.setenv("TREADLE_API_KEY", "sesame")
    with proxying(tiny_server) as proxy:
        proxy.key = "sesame"
        with pytest.raises(TreadleError, match="TREADLE_API_KEY is sent to no --url"):
            status_of(command, f"--url {proxy.url} --requests 1 --output-tokens 2")


def test_a_servers_words_are_shown_in_any_encoding_and_cannot_reverse_the_line(monkeypatch):
    report = report_on([Mock(name="a\u202eb\u4e2dc")], Load(requests=1), Workload(output_tokens=(2, 2)))
    assert report["servers"][0]["model"] == "a?b\u4e2dc"
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    print_report(report)
    assert b"(a?b?c)" in out.buffer.getvalue()


def test_a_signal_still_gives_a_report_and_ends_the_daemon(tiny_file):
    flags = ["-m", tiny_file, "--rounds", "999", "--requests", "2", "--output-tokens", "4", "--json"]
    line = [*BENCH, *map(str, flags), "--", "--in-process", "-a", "mine", "-t", "1", "-c", "1024"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("round 1" in line for line in process.stderr)
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGINT)
            out, err = process.communicate()
        finally:
            process.kill()
    report = strict_json(out)
    assert (process.returncode, report["interrupted"], report["servers"][0]["model"]) == (130, True, "mine")
    assert report["output_tokens"] >= 8 and "Traceback" not in err
    assert children and eventually(lambda: not any(child.is_running() for child in children))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--users 2 --rate 3", "either --users or --rate"),
        ("--rate nan", "--rate must be"),
        ("--burst 3", "needs --rate"),
        ("--users 9 --requests 3", "at least --users"),
        ("--prompt-tokens 9-3", "rising range"),
        ("--duration soon", "not a time"),
        ("--objective first=500", "not a time"),
        ("--objective ttft=1s", "first, token, gap, total"),
        ("--objective first=1s --share 0.95", "percentage"),
        ("--workload poems", "roleplay"),
        ("--turns 3", "needs --workload turns"),
        ("--penalty-cost", "--users 2"),
        ("--extra-body '{\"stream\": false}'", "stream is set by the harness"),
        ("--html /nowhere/r.html", "cannot write"),
        (f"--html {'x' * 300}", "cannot write"),
        ("--replay ''", "needs a path"),
        ("--url 127.0.0.1:1?key=a", "no query"),
        ("--url http://me:word@127.0.0.1:1", "no user or password"),
        ("-- -np 4", "needs -m"),
        ("-m x.gguf -- --host=127.0.0.2", "loopback"),
    ],
)
def test_a_mistaken_flag_is_named(command, line, words):
    with pytest.raises(typer.BadParameter, match=re.escape(words)):
        status_of(command, f"--url 127.0.0.1:{free_port()} {line}")


def test_a_server_that_is_not_there_is_one_line(command):
    with pytest.raises(TreadleError, match=r"failed a first request \(connect\)"):
        status_of(command, f"--url 127.0.0.1:{free_port()}")


def test_the_page_loads_nothing_and_keeps_a_servers_text_as_text():
    markup = '</td><script src="x">$\\a$</script>'
    mock = Mock(name=markup, instead=lambda number, _: reply(500, {"error": markup}) if number == 0 else None)
    load, objective = Load(requests=3), Objective({"first": 1}, 0.5)
    report = report_on([mock], load, Workload(output_tokens=(3, 3)), objective, sweep_limit=2)
    tags, links, texts = [], [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for name, value in attributes if name.endswith(("href", "src")))

        def handle_data(self, data):
            texts.append(data)

    Reader().feed(render_html_report(report))
    assert tags.count("svg") == 4 and "script" not in tags
    assert all(link.startswith("#") for link in links)
    assert markup in texts and any(f"({markup})" in text for text in texts)


def test_the_manual_has_every_flag_and_every_key(command):
    def keys(value):
        if isinstance(value, list):
            return set().union(*map(keys, value))
        return set(value).union(*map(keys, value.values())) if isinstance(value, dict) else set()

    settings = [Mock()], Load(users=2, requests=2), Workload(output_tokens=(2, 2)), Objective({"first": 1})
    reports = [report_on(*settings, **mode) for mode in ({}, {"sweep_limit": 2}, {"penalty_cost": True})]
    names = {re.sub(r"_p\d\d$", "", key) for key in keys(reports)}
    names |= {option.opts[0] for option in command.params if option.opts[0].startswith("-")}
    assert {name for name in names if not re.search(f"`{name}[` ]", MANUAL)} == set()
