"""`serve --check`, and a new daemon that takes over an old one's port."""

import asyncio
import signal
import subprocess
from collections import Counter

import aiohttp
import pytest

from tests.support.cards import Cards
from tests.support.server import TREADLE, eventually, serving, starting

pytestmark = pytest.mark.tier2  # Each test starts whole commands.

MIB = 2**20


def check(*flags):
    done = subprocess.run([*TREADLE, "serve", "--check", *map(str, flags)], capture_output=True, text=True)
    return done.returncode, (done.stdout + done.stderr).splitlines()


def test_check_names_every_fault_once(tiny_file, tmp_path):
    (tmp_path / "keys").write_text("version = 7\n")
    (config := tmp_path / "c.toml").write_text(f"""
        ctx-siz = 4
        log-level = "loud"
        top-k = "many"
        api-key-file = "keys"
        [models.good]
        model = "{tiny_file}"
        [models.missing]
        model = "nowhere.gguf"
        [models.huge]
        model = "{tiny_file}"
        ctx-size = 1000000000
        [models.wrong]
        model = "{tiny_file}"
        reranking = true
        parallel = -5
    """)
    status, lines = check("--config", config)
    causes = "Did you mean ctx-size", "loud", "top-k", "key file", "nowhere.gguf", "model huge", "cross-enc", "parallel"
    assert (status, len(lines)) == (2, len(causes)), lines
    assert [sum(cause in line for line in lines) for cause in causes] == [1] * len(causes), lines


def test_check_refuses_a_broken_template_and_a_usage_file_that_cannot_be_written(tiny_file):
    status, lines = check(
        "-m", tiny_file, "--chat-template", "{% if %}", "--keep-usage", "--usage-file", tiny_file / "x"
    )
    assert (status, "cannot be written" in lines[0], "is broken at line 1" in lines[1]) == (2, True, True), lines


def test_check_passes_beside_the_running_daemon(tiny_server, tiny_file):
    assert check("-m", tiny_file, "--port", tiny_server.port) == (0, ["No fault was found."])


async def test_a_new_daemon_takes_the_port_under_16_streaming_users_and_no_call_fails(tiny_file):
    flags = "-m", tiny_file, "--in-process", "-t", 1, "-np", 16, "--reuse-port", "-a"
    answered_by = Counter()
    is_over = asyncio.Event()

    async def user(url, number):
        """Half of them keep their connection, and none tries a call again."""
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=number % 2)) as session:
            while not is_over.is_set():
                body = {"prompt": "a", "max_tokens": 5 + 10 * number, "ignore_eos": True, "stream": True}
                async with session.post(f"{url}/v1/completions", json=body) as response:
                    text = await response.text()
                assert response.status == 200 and text.endswith("[DONE]\n\n") and '"length"' in text, text
                answered_by["new" if '"new"' in text else "old"] += 1

    with serving(*flags, "old") as old, starting(*flags, "new", port=old.port) as new:
        async with asyncio.TaskGroup() as users:
            for number in range(16):
                users.create_task(user(old.url, number))
            await asyncio.to_thread(eventually, lambda: "Serving on" in new.log and answered_by["new"])
            assert await asyncio.to_thread(old.stop, signal.SIGTERM) == 0
            before = answered_by["new"]
            await asyncio.to_thread(eventually, lambda: answered_by["new"] > before + 32)
            is_over.set()
        assert answered_by["old"] and "time for draining is up" not in old.log


def test_a_new_daemon_that_fails_never_takes_a_connection(tiny_file, tmp_path):
    (config := tmp_path / "c.toml").write_text(f'[models.a]\nmodel = "{tiny_file}"\n[models.b]\nmodel = "none.gguf"')
    with (
        serving("-m", tiny_file, "--in-process", "-t", 1, "--reuse-port") as old,
        starting("--config", config, "--in-process", "--reuse-port", port=old.port) as new,
    ):
        while new.process.poll() is None:
            assert old.health() == 200
        assert (new.process.returncode, "the port is not taken over, since b failed" in new.log) == (1, True)
        assert "Serving on" not in new.log


def test_with_no_room_on_the_gpu_it_exits_where_it_would_otherwise_use_the_cpu(tiny_file, tmp_path):
    command = Cards([16 * MIB]).command(tmp_path)
    flags = "-m", tiny_file, "--in-process", "-t", 1, "-c", 256, "--gpu-reserve", "16MiB"
    with serving(*flags, command=command) as server:
        assert server.workers()[0]["device"] == "cpu"
    with starting(*flags, "--reuse-port", command=command) as server:
        assert server.process.wait(60) == 1
        assert "GPU" in server.log and "--reuse-port" in server.log and "Serving on" not in server.log
