"""`treadle chat`, through real pipes and a real terminal."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from tests.support.proxy import proxying
from tests.support.server import TIMEOUT_SECONDS, TREADLE, eventually, serving
from treadle.daemon.cli.flags.client_keys import default_daemon_key

pytestmark = pytest.mark.tier2  # Each test starts whole commands.

UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"
# A shell's background job ignores SIGINT, and so would the chat if the tests ran in one.
TAKE_TERMINAL = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.login_tty(0)
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture
def proxy(tiny_server):
    with proxying(tiny_server) as proxy:
        yield proxy


def piped(text, *flags):
    data = text if isinstance(text, bytes) else text.encode()
    result = subprocess.run([*TREADLE, "chat", *map(str, flags)], input=data, capture_output=True)
    assert b"Traceback" not in result.stderr, result.stderr.decode()
    return result.returncode, result.stdout.decode(), result.stderr.decode()


class Terminal:
    def __init__(self, process, master):
        self.process, self.master, self.shown, self._read = process, master, b"", 0

    def until(self, text):
        while (found := self.shown.find(text.encode(), self._read)) < 0:
            assert select.select([self.master], [], [], TIMEOUT_SECONDS)[0], self.shown
            self.shown += os.read(self.master, 1 << 16)
        self._read = found + len(text.encode())

    def type(self, keys, *replies):
        os.write(self.master, keys.encode())
        for reply in replies:
            self.until(reply)


@contextmanager
def terminal(folder, *flags):
    master, slave = pty.openpty()
    env = os.environ | {"TERM": "xterm", "XDG_STATE_HOME": str(folder), "INPUTRC": os.devnull}
    command = [sys.executable, "-c", TAKE_TERMINAL, *TREADLE, "chat", *map(str, flags)]
    with subprocess.Popen(command, stdin=slave, env=env) as process:
        os.close(slave)
        try:
            yield Terminal(process, master)
        finally:
            process.kill()
            os.close(master)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def contents(body):
    return [message["content"] for message in body["messages"]]


def tokens_of(server, text, **options):
    return server.ask("/tokenize", {"content": text} | options)["tokens"]


def listed(log, title):
    """The ids in the first listing with this title."""
    rows = re.search(rf"^{title}: \d+ tokens\n((?: +\d+ .*\n)+)", log, re.MULTILINE)[1]
    return [int(row.split()[0]) for row in rows.split("\n")[:-1]]


def test_a_pipe_gets_the_answers_that_the_api_gives_and_nothing_else(proxy, tiny_server):
    proxy.key = "sesame"
    flags = "--url", proxy.url + "v1", "--api-key", "sesame", "-sys", "Be kind.", "--regex", "[a-z ]{30}", "--seed", 5
    guidance = "--cfg-scale", 2, "--cfg-negative-prompt", "Be rude.", "-l", "100-inf", "--verbose-prompt", "--timings"
    status, out, log = piped("\ufeffHello\r\n\n/quit\n", *flags, *guidance)

    fields = {"regex": "[a-z ]{30}", "seed": 5, "cfg_scale": 2, "negative_prompt": "Be rude."}
    messages, answers = [{"role": "system", "content": "Be kind."}], []
    for text in ("Hello", "/quit"):
        messages.append({"role": "user", "content": text})
        body = fields | {"messages": messages, "logit_bias": [[100, False]]}
        answers.append(tiny_server.ask("/v1/chat/completions", body)["choices"][0]["message"]["content"])
        messages.append({"role": "assistant", "content": answers[-1]})
    assert (status, out) == (0, f"{answers[0]}\n{answers[1]}\n")
    prompt = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert listed(log, "prompt") == tokens_of(tiny_server, prompt.format("Be kind."))
    assert listed(log, "negative prompt") == tokens_of(tiny_server, prompt.format("Be rude."))
    assert len(re.findall(r"answer: \d+ tokens at", log)) == 2


def test_a_model_cannot_send_control_codes(proxy):
    codes = "".join(map(chr, [*range(32), *range(0x7F, 0xA0)]))
    proxy.deltas = [{"reasoning_content": f"hm{codes}"}, {"content": "a\x1b"}, {"content": f"]0;title\x07{codes}z"}]
    status, out, log = piped(b"one\ntwo \xff\n", "--url", proxy.url, "--single-turn")
    assert contents(proxy.bodies()[0]) == ["one\ntwo \ufffd"]
    assert status == 0 and out.startswith("a␛]0;title␇") and out.endswith("z\n") and log.startswith("hm")
    assert set(out + log) & set(codes) == {"\t", "\n"}


def test_a_full_context_loses_the_oldest_turns_and_an_impossible_message_fails_the_pipe(proxy):
    lines = [letter * 100 for letter in "QWXYZ"] + ["J" * 600, "never sent"]
    status, out, log = piped("\n".join(lines), "--url", proxy.url, "-sys", "S", "--regex", "ok")
    assert (status, out) == (1, "ok\n" * 5)
    assert contents(proxy.bodies()[4]) == ["S", lines[2], "ok", lines[3], "ok", lines[4]]
    assert "leaving out the oldest" in log and re.search("treadle: .*512", log)


def test_raw_mode_keeps_one_transcript_and_hands_back_at_the_reverse_prompt(proxy, tiny_server):
    script = "-p", "Log\\nA:", "-r", "A:", "--in-prefix", " ", "--in-suffix", "<|im_end|>B:"
    guidance = "--cfg-scale", 1.5, "--cfg-negative-prompt", "Not\\nA:", "--verbose-prompt"
    status, out, log = piped("one\n<|im_end|>\n", "--url", proxy.url, "--regex", " yes\nA: more", *script, *guidance)
    assert status == 0 and re.fullmatch(r"(<\|im_end\|>B: yes\nA: ?\n){2}", out)
    first, second = proxy.bodies("/completion")
    assert first["prompt"] == listed(log, "prompt") == tokens_of(tiny_server, "Log\nA: one<|im_end|>B:")
    assert listed(log, "negative prompt") == tokens_of(tiny_server, "Not\nA: one<|im_end|>B:")
    text = tiny_server.ask("/detokenize", {"tokens": second["prompt"]})["content"]
    assert text == "Log\nA: one<|im_end|>B: yes\nA: <|im_end|><|im_end|>B:"
    assert second["prompt"].count(2) == 2  # the suffixes' control tokens, and not the one that was typed


def test_raw_mode_writes_past_the_context_and_keeps_the_start(proxy, tiny_server):
    status, out, log = piped(
        "", "--url", proxy.url, "-p", "QWXYZ" * 40, "--keep", 7, "-n", 700, "--regex", "[0-9]{999}"
    )
    assert status == 0 and re.fullmatch(r"[0-9]{700}\n", out)
    _, *later = proxy.bodies("/completion")
    assert later and "the context is full: leaving out" in log
    for body in later:
        text = tiny_server.ask("/detokenize", {"tokens": body["prompt"]})["content"]
        assert re.fullmatch("QWXYZQW[0-9]+", text) and text[7:] in out


def test_the_daemons_own_limit_ends_an_answer_and_is_not_taken_for_a_full_context(tiny_file):
    with serving("-m", tiny_file, "--in-process", "-t", 1, "--predict", 3, "--ignore-eos") as server:
        assert piped("Hi\n", "--url", server.url)[::2] == (0, "")
        assert piped("", "--url", server.url, "-p", "Hi", "--single-turn")[0] == 0
        assert server.get("/api/extra/perf").json["total_gens"] == 2


def test_a_terminal_has_editing_history_and_commands_and_ctrl_c_stops_only_the_answer(proxy, tmp_path):
    history = tmp_path / "treadle" / "chat_history"
    history.parent.mkdir()
    history.write_text("from before\n")
    with terminal(tmp_path, "--url", proxy.url, "--regex", "fine") as tty:
        tty.until("> ")
        tty.type(f"{UP}{LEFT * 6}long \r", "fine", "answer: ", "> ")
        proxy.deltas, proxy.hangs = [{"content": "half an ans"}], True
        tty.type("two\\\r", ". ")
        tty.type("lines\r", "half an ans")
        tty.type(CTRL_C, "[stopped]", "> ")
        assert proxy.left.wait(TIMEOUT_SECONDS)
        tty.type("/set top_p 7\r", "top_p must be a number from 0 to 1", "> ")
        tty.type("/set top-k 3\r", "top_k 3", "> ")
        tty.type("/nonsense\r", "no command /nonsense", "> ")
        tty.type("\x1b[200~pasted\rlines\x1b[201~\r", "answer: ", "> ")
        turns = ["from long before", "fine", "two\nlines", "half an ans", "pasted\nlines"]
        assert contents(proxy.bodies()[-1]) == turns and proxy.bodies()[-1]["top_k"] == 3
        tty.type("/retry\r", "answer: ", "> ")
        assert len(proxy.bodies()) == 4 and contents(proxy.bodies()[-1]) == turns
        proxy.key = "new"
        tty.type("refused\r", "a key is needed", "> ")
        proxy.key = None
        tty.type("/retry\r", "answer: ", "> ")
        assert contents(proxy.bodies()[-1]) == [*turns, "fine", "refused"]
        tty.type("/clear\r", "[cleared]", "> ")
        tty.type("/system Be brief.\r", "\n", "> ")
        tty.type("//etc\r", "answer: ", "> ")
        assert contents(proxy.bodies()[-1]) == ["Be brief.", "/etc"]
        tty.type(CTRL_D)
        assert tty.process.wait(TIMEOUT_SECONDS) == 0
    assert "from long before\n" in history.read_text() and history.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("ending", ["quit", "kill"])
def test_a_daemon_of_its_own_survives_ctrl_c_and_ends_with_the_chat(tiny_file, tmp_path, ending):
    flags = "-m", tiny_file, "-t", 1, "--no-history", "-r", "END", "--in-prefix", "you: ", "--regex", "7{30000}"
    with terminal(tmp_path, *flags) as tty:
        tty.until("you: ")
        children = psutil.Process(tty.process.pid).children(recursive=True)
        [daemon] = [child for child in children if "serve" in child.cmdline()]
        [(ip, port)] = [connection.laddr for connection in daemon.net_connections() if connection.status == "LISTEN"]
        assert ip == "127.0.0.1"
        assert "check --api-key" in piped("Hi", "--url", f"{ip}:{port}")[2]
        tty.type("go\r", "777")
        tty.type(CTRL_C, "[stopped]", "you: ")
        tty.type("/set regex (ab){3}END\r", "you: ")
        tty.type("again\r", "abababEND", "you: ")
        tty.type("/quit\r") if ending == "quit" else tty.process.kill()
        assert tty.process.wait(TIMEOUT_SECONDS) == (0 if ending == "quit" else -signal.SIGKILL)
    eventually(lambda: all(map(has_ended, children)))
    assert not (tmp_path / "treadle").exists()


def test_two_chats_at_once_both_keep_their_history(proxy, tmp_path):
    flags = "--url", proxy.url, "--regex", "fine"
    with terminal(tmp_path, *flags) as one, terminal(tmp_path, *flags) as other:
        for tty in (one, other):
            tty.until("> ")
        for tty, line in ((one, "first"), (other, "second"), (one, "third")):
            tty.type(f"{line}\r", "answer: ", "> ")
    assert (tmp_path / "treadle" / "chat_history").read_text().split() == ["first", "second", "third"]


def test_the_daemons_keys_go_only_to_the_default_address(proxy, monkeypatch):
    monkeypatch.setenv("TREADLE_API_KEY", "sesame, second")
    assert default_daemon_key() == "sesame"
    monkeypatch.setenv("TREADLE_API_KEY", '["sesame", "second"]')
    assert default_daemon_key() == "sesame"
    monkeypatch.setenv("TREADLE_PORT", "9000")
    assert default_daemon_key() is None
    monkeypatch.delenv("TREADLE_PORT")
    monkeypatch.setenv("TREADLE_API_KEY", "sesame")
    proxy.key = "sesame"
    assert "TREADLE_API_KEY is sent to no --url" in piped("Hi", "--url", proxy.url)[2]


def test_mistakes_are_named_in_one_line(proxy, tmp_path):
    proxy.key = "sesame"
    for flags, cause in (
        (("--url", proxy.url), "a key is needed; check --api-key"),
        (("--url", proxy.url, "--api-key", "sesame", "--cfg-negative-prompt", "x"), "--cfg-scale"),
        (("--url", proxy.url, "-t", 2), "need -m or -hf"),
        (("-m", tmp_path / "absent.gguf"), "absent.gguf"),
    ):
        status, out, log = piped("Hello", *flags)
        assert status and not out and cause in log and log.count("\n") == 1
