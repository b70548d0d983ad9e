"""The console in real Chromium, behind a proxy's prefix."""

import json
import math
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.proxy import proxying
from tests.support.server import TIMEOUT_SECONDS, TREADLE

pytestmark = pytest.mark.tier2

OFFLINE = (
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    *("--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
)
VIEWS = {"Chat": "#order li", "Live": ".worker", "RoPE": "#rope figure", "Memory": "#memory figure"}
HOSTILE = f"""\
<script>window.hit = 1</script><img src=x onerror="window.hit = 1"><style>* {{ display: none }}</style>
[a](javascript:window.hit=1) [b](JaVaScRiPt:x) [c](data:text/html,x) [d](//example.invalid) [e](../slots)
![picture](https://example.invalid/p.png) [f](https://example.invalid/"onmouseover="window.hit=1)

# Title <b>x</b>
1. **bold** and *slanted*, `<i>` and snake_case_name
   - inner

| A | B |
|---|---|
| {"wide " * 60} | <td> |

```html
</code></pre><iframe src=x>{"x" * 300}
```
{"> " * 3000}deep
{"[*_`" * 3000}
"""
# The least contrast of any text on show, by WCAG's formula, and the controls that have no name.
AUDIT = """() => {
  const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((each) => each / 255)
    .map((each) => (each <= 0.04045 ? each / 12.92 : ((each + 0.055) / 1.055) ** 2.4))
    .reduce((sum, each, index) => sum + each * [0.2126, 0.7152, 0.0722][index], 0);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour.startsWith("rgb(") ? colour : behind(node.parentElement);
  };
  const shown = [...document.querySelectorAll("body *")].filter((node) => node.checkVisibility());
  const ratios = shown.filter((node) => [...node.childNodes].some((each) => each.nodeType == 3 && each.data.trim()))
    .map((node) => [getComputedStyle(node).color, behind(node)].map((each) => luminance(each) + 0.05))
    .map((pair) => Math.max(...pair) / Math.min(...pair));
  const unnamed = shown.filter((node) => node.matches("input, select, textarea, button, [role=img]"))
    .filter((node) => !(node.labels?.length || node.ariaLabel || node.textContent.trim()));
  const sideways = [document.documentElement, ...document.querySelectorAll("main, #scroller, #settings")]
    .filter((node) => node.scrollWidth > node.clientWidth);
  return [Math.min(...ratios), [...unnamed, ...sideways].map((node) => node.outerHTML.slice(0, 80))];
}"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    assert shutil.which("chromium"), "these tests need chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture
def proxy(tiny_server):
    with proxying(tiny_server) as proxy:
        yield proxy


@pytest.fixture
def page(browser, proxy):
    """It may raise no error, break no policy, and ask for nothing outside the prefix."""
    page, faults = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
    page.set_default_timeout(1000 * TIMEOUT_SECONDS / 3)
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "console", lambda message: message.text.startswith("Failed to load resource") or faults.append(message.text)
    )
    page.on("request", lambda request: request.url.startswith(proxy.url) or faults.append(request.url))
    yield page
    page.close()
    assert not faults


def start(page, proxy):
    page.goto(proxy.url)
    page.wait_for_selector("#status[data-state=ready]")


def say(page, text):
    page.fill("#message", text)
    page.click("#send")


def answer(page):
    return page.wait_for_selector("article:last-child:has(.regenerate)")


def tab_to(page, selector, key="Tab"):
    for _ in range(100):
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
        page.keyboard.press(key)
    pytest.fail(f"the keyboard never reached {selector}")


def command(*words):
    return json.loads(subprocess.run([*TREADLE, *map(str, words), "--json"], capture_output=True, check=True).stdout)


def test_a_guided_chat_with_an_order_and_probabilities_needs_only_the_keyboard(page, proxy, tiny_server):
    start(page, proxy)
    keys = page.keyboard
    for name, text in {"negative_prompt": "Be rude.", "max_tokens": "8", "seed": str(2**60 + 1)}.items():
        tab_to(page, f"[name={name}]")
        keys.insert_text(text)
    tab_to(page, "[name=probabilities]")
    keys.press("Space")
    tab_to(page, "[aria-label='Move top-k down']")
    keys.press("Enter")
    keys.press("Enter")
    tab_to(page, "[data-name=top_n_sigma] [type=checkbox]")
    keys.press("Space")
    tab_to(page, "#message", "Shift+Tab")
    keys.insert_text("Hello")
    keys.press("Enter")
    answer(page)

    [sent] = proxy.bodies()
    assert sent["samplers"][:4] == ["penalties", "dry", "top_k", "top_a"]
    assert (sent["negative_prompt"], sent["cfg_scale"], sent["seed"]) == ("Be rude.", 1.5, str(2**60 + 1))
    assert "temperature" not in sent
    entries = tiny_server.ask("/v1/chat/completions", sent | {"stream": False})["choices"][0]["logprobs"]["content"]
    assert page.locator(".tokens span").count() == len(entries)
    tab_to(page, ".tokens", "Shift+Tab")
    keys.press("End")
    shown = [float(percentage[:-1]) for percentage in page.locator(".alternatives li > :last-child").all_inner_texts()]
    assert shown[:5] == pytest.approx(
        [100 * math.exp(entry["logprob"]) for entry in entries[-1]["top_logprobs"]], abs=0.06
    )

    page.reload()
    answer(page)
    say(page, "More")
    page.wait_for_selector("article:nth-child(4) .regenerate")
    assert proxy.bodies()[1] | {"messages": sent["messages"]} == sent and len(proxy.bodies()[1]["messages"]) == 3


def test_an_answer_can_be_stopped_and_regenerated_and_a_refusal_loses_nothing(page, proxy):
    start(page, proxy)
    page.fill("[name=max_tokens]", "4")
    proxy.deltas, proxy.hangs = [{"reasoning_content": "Let me see."}, {"content": "Half an ans"}], True
    say(page, "Hello")
    page.wait_for_selector(".text :text('Half an ans')")
    page.get_by_role("button", name="Stop").click()
    assert "Stopped" in answer(page).inner_text() and proxy.left.wait(TIMEOUT_SECONDS)
    assert page.text_content(".assistant .thinking p") == "Let me see."

    page.get_by_role("button", name="Regenerate").click()
    page.wait_for_selector("article:last-child :text('cached')")
    assert proxy.bodies()[1] == proxy.bodies()[0] and page.locator("#messages article").count() == 2

    say(page, "J" * 600)
    page.wait_for_selector("#chat-error:has-text('512')")
    assert page.input_value("#message") == "J" * 600 and page.locator("#messages article").count() == 2


def test_hostile_output_stays_text_and_every_view_fits_a_phone_in_light_and_dark(page, proxy):
    page.set_viewport_size({"width": 320, "height": 640})
    start(page, proxy)
    proxy.deltas = [{"reasoning_content": HOSTILE[:200]}]
    proxy.deltas += [{"content": HOSTILE[at : at + 997]} for at in range(0, len(HOSTILE), 997)]
    say(page, HOSTILE[:200])
    answer(page)
    texts = page.locator("#messages :is(.text, .thinking p) *")
    allowed = "P A H3 OL UL LI STRONG EM CODE PRE DIV TABLE THEAD TBODY TR TH TD BLOCKQUOTE"
    assert set(texts.evaluate_all("all => all.map(each => each.tagName)")) == set(allowed.split())
    names = texts.evaluate_all("all => all.flatMap(each => each.getAttributeNames())")
    assert set(names) == {"href", "title", "target", "rel", "start", "tabindex", "class"}
    links = page.locator("#messages a").evaluate_all("all => all.map(each => [each.text, each.origin])")
    assert links == [["picture", "https://example.invalid"], ["f", "https://example.invalid"]]
    assert HOSTILE.split("\n")[0] in page.inner_text(".assistant .text") and page.evaluate("window.hit") is None
    assert page.inner_text(".assistant ol p") == "bold and slanted, <i> and snake_case_name"

    def audit():
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            contrast, faults = page.evaluate(AUDIT)
            assert contrast >= 4.5 and not faults

    for view, sign in VIEWS.items():
        page.get_by_role("link", name=view).click()
        page.wait_for_selector(sign, state="attached")
        audit()
    page.get_by_role("link", name="Chat").click()
    page.get_by_role("button", name="Settings").click()
    page.click("#settings summary")
    audit()


def test_the_forms_give_what_the_commands_give(page, proxy, tiny_file):
    def report(view, **values):
        page.get_by_role("link", name=view).click()
        section = page.locator(f"#{view.lower()}")
        for summary in section.locator("form summary").all():
            summary.click()
        for name, value in values.items():
            field = section.locator(f"[name={name}]")
            field.select_option(value) if name.startswith("cache") else field.fill(str(value))
        section.locator(".result:not([aria-busy])").wait_for()
        assert section.locator("figure polyline").count() >= 3
        return json.loads(section.locator(".json code").text_content())

    def copied(name):
        page.get_by_role("button", name=name).click()
        page.wait_for_selector("button:text('Copied'):visible")
        return page.evaluate("navigator.clipboard.readText()")

    start(page, proxy)
    expected = command("rope", "-m", tiny_file, "--ctx", 100_000, "--rope-freq-base", 50_000)
    assert report("RoPE", ctx=100_000, rope_freq_base=50_000) == expected
    page.get_by_role("radio", name="yarn").check()
    assert copied("Copy the flags for llama-server") == expected["methods"][3]["flags"]["llama-server"]

    shown = report("Memory", gpu_memory="74MiB", gpu_reserve="1MB", ctx_size=60_000, cache_type_k="f16", parallel=3)
    flags = copied("Copy the flags").split()
    assert flags == ["--parallel", "3", "--ctx-size", "60000", "--gpu-reserve", "1MB"]
    assert shown == command("plan", "-m", tiny_file, "--gpu-memory", "74MiB", *flags) and shown["gpu_layers"] == 1
    page.fill("[name=gpu_memory]", "40")
    page.wait_for_selector("#memory form .error:has-text('with a unit')")


def test_a_key_is_asked_for_until_it_is_right_and_the_live_view_follows_the_daemon(page, proxy, tiny_server):
    proxy.key = "sesame"
    page.goto(proxy.url + "#live")
    page.wait_for_selector("dialog[open]:has-text('a key is needed')")
    for key in ("wrong", "sesame"):
        with page.expect_response(re.compile("console/about$")):
            page.fill("dialog[open] #key", key)
            page.keyboard.press("Enter")
    page.wait_for_selector(".worker")
    assert page.locator(".slots i").count() == 4

    def load():
        body = {"prompt": "one two three " * 20, "n_predict": 400, "ignore_eos": True}
        while not done:
            tiny_server.ask("/completion", body)

    def figure(name):
        return page.locator("#figures .card", has_text=name).locator("dt + dd")

    done = False
    with ThreadPoolExecutor(8) as pool:
        try:
            for _ in range(8):
                pool.submit(load)
            for name, value in {"Busy slots": "4", "Queue": "[1-4]", "Tokens/s": "[1-9].*"}.items():
                figure(name).filter(has_text=re.compile(f"^{value}$")).wait_for()
        finally:
            done = True
    figure("Busy slots").filter(has_text="0").wait_for()
