"""Drive SillyTavern's own pages against Treadle: connect, count tokens, stream, stop and continue, in each mode.

    npm install --ignore-scripts sillytavern
    unshare -rn sh -c 'ip link set lo up; python benchmarks/sillytavern.py node_modules/sillytavern MODEL.gguf'

SillyTavern reaches for the internet, so this runs only where there is nothing but loopback. With --record it writes
what SillyTavern sent, less its prompts, in the form that tests/daemon/dialects/test_sillytavern.py replays.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from playwright.sync_api import Page, sync_playwright

TREADLE, TAVERN = "http://127.0.0.1:8080", "http://127.0.0.1:8000"
RECORDING_TREADLE = """
import json, runpy, sys
from aiohttp import web
from treadle.daemon.dialects import reply_stream

reply_stream.KEEP_ALIVE_SECONDS = 0.01  # so that every stream has comments in it
log, handle = open(sys.argv.pop(1), "w", buffering=1), web.Application._handle

async def recorded(app, request):
    if "urllib" not in request.headers.get("User-Agent", ""):
        body = json.loads(await request.read() or "null")
        print(json.dumps({"method": request.method, "path": request.path_qs, "body": body}), file=log)
    return await handle(app, request)

web.Application._handle = recorded
runpy.run_module("treadle.daemon.cli", run_name="__main__")
"""
CONFIG = """
browserLaunch: {enabled: false}
whitelistDockerHosts: false
enableDownloadableTokenizers: false
extensions: {enabled: false, autoUpdate: false, models: {autoDownload: false}}
"""
MODES = {  # its API, its type, the field for the address, and the address
    "llama.cpp": ("textgenerationwebui", "llamacpp", "#llamacpp_api_url_text", TREADLE),
    "KoboldCpp": ("textgenerationwebui", "koboldcpp", "#koboldcpp_api_url_text", TREADLE),
    "KoboldAI Classic": ("kobold", None, "#api_url_text", TREADLE + "/api"),
}
ANSWER = "SillyTavern.getContext().chat.at(-1)"
LONGEST_TOKENS = 2000


def ask(url: str, body: Any = None) -> bytes:
    with urllib.request.urlopen(url, body and json.dumps(body).encode()) as response:
        return bytes(response.read())


def wait(condition: Callable[[], object], what: str) -> None:
    for _ in range(1500):
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.2)
    sys.exit(f"gave up waiting for {what}")


@contextmanager
def running(log: Path, *command: object) -> Iterator[None]:
    with log.open("w") as output, subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process:
        try:
            yield
        finally:
            process.terminate()


def start_tavern(stack: ExitStack, package: Path, folder: Path) -> None:
    settings = json.loads((package / "default/content/settings.json").read_text())
    settings |= {"firstRun": False, "main_api": "textgenerationwebui"}
    settings["power_user"] |= {"context_derived": True, "instruct_derived": True}  # so that it reads /props
    (folder / "data/default-user").mkdir(parents=True)
    (folder / "data/default-user/settings.json").write_text(json.dumps(settings))
    (folder / "config.yaml").write_text(CONFIG)
    flags = "--configPath", folder / "config.yaml", "--dataRoot", folder / "data"
    stack.enter_context(running(folder / "tavern.log", "node", package / "server.js", *flags))
    wait(lambda: ask(TAVERN), "SillyTavern")


def set_control(page: Page, selector: str, value: bool | int) -> None:
    """For those in a closed drawer."""
    page.evaluate(
        "([id, value]) => $(id).prop(typeof value == 'boolean' ? 'checked' : 'value', value).trigger('input')",
        [selector, value],
    )


def connect(page: Page, api: str, kind: str | None, field: str, url: str) -> str:
    page.click("#API-status-top")
    page.select_option("#main_api", api)
    if kind:
        page.select_option("#textgen_type", kind)
    page.fill(field, url)
    page.locator(field).blur()  # its list of earlier addresses covers the button
    page.click(f"#api_button_{api}" if kind else "#api_button")
    page.wait_for_function("SillyTavern.getContext().onlineStatus == 'treadle-model'")
    page.click("#API-status-top")
    return str(page.evaluate("SillyTavern.getContext().onlineStatus"))


def generated_tokens() -> int:
    wait(lambda: not json.loads(ask(TREADLE + "/workers"))[0]["busy_slots"], "the slot to be freed")
    return int(json.loads(ask(TREADLE + "/workers"))[0]["generated_tokens"])


def exercise(page: Page, name: str) -> None:
    api, kind, *_ = MODES[name]
    model = connect(page, *MODES[name])

    words = f"Count these 12345 words for {name}."
    count = page.evaluate("words => SillyTavern.getContext().getTokenCountAsync(words)", words)
    assert count == len(json.loads(ask(TREADLE + "/tokenize", {"content": words}))["tokens"]), count

    set_control(page, f"#streaming_{api}", True)
    set_control(page, "#ban_eos_token_textgenerationwebui" if kind else "#use_default_badwordsids", True)
    set_control(page, "#amount_gen", LONGEST_TOKENS)
    before = generated_tokens()
    page.fill("#send_textarea", "Tell me a long story about a lighthouse.")
    page.click("#send_but")
    page.wait_for_selector("#mes_stop", state="visible")
    for length in (20, 60):
        page.wait_for_function(f"!{ANSWER}.is_user && {ANSWER}.mes.length > {length}")
    page.click("#mes_stop")
    page.wait_for_selector("#send_but", state="visible")
    made, stopped = generated_tokens() - before, page.evaluate(f"{ANSWER}.mes")
    assert made < LONGEST_TOKENS, made

    set_control(page, f"#streaming_{api}", False)
    set_control(page, "#amount_gen", 16)
    page.click("#options_button")
    page.click("#option_continue")
    page.wait_for_function(f"{ANSWER}.mes.length > {len(stopped)}")
    page.wait_for_selector("#send_but", state="visible")
    assert not (errors := page.locator(".toast-error").all_inner_texts()), errors
    print(f"{name}: connected to {model}, counted {count} tokens, stopped after {made}, continued: {stopped[:50]!r}")


def shapes(lines: list[str]) -> list[Any]:
    """Each distinct request, with a plain prompt for SillyTavern's."""
    found = []
    for request in map(json.loads, lines):
        for name in {"prompt", "content"} & set(request["body"] or ()):
            request["body"][name] = "Hello"
        if request not in found:
            found.append(request)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--record", type=Path)
    parser.add_argument("--chromium", default="/usr/bin/chromium")
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("run this in a network namespace that has only loopback")

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        requests, flags = folder / "requests", ("-m", options.model, "-a", "treadle-model", "--in-process", "-t", 1)
        treadle = sys.executable, "-c", RECORDING_TREADLE, requests, "serve", *flags
        stack.enter_context(running(folder / "treadle.log", *treadle))
        start_tavern(stack, options.package.resolve(), folder)
        wait(lambda: ask(TREADLE + "/health"), "Treadle")
        page = stack.enter_context(sync_playwright()).chromium.launch(executable_path=options.chromium).new_page()
        page.set_default_timeout(120_000)
        page.goto(TAVERN)
        page.wait_for_selector("#preloader", state="detached")
        recorded, seen = [], 0
        for name in MODES:
            exercise(page, name)
            lines = requests.read_text().splitlines()
            recorded += [json.dumps({"mode": name} | shape) + "\n" for shape in shapes(lines[seen:])]
            seen = len(lines)
        assert "Traceback" not in (log := (folder / "treadle.log").read_text()), log
        if options.record:
            options.record.write_text("".join(recorded))


if __name__ == "__main__":
    main()
