"""The console's main jobs in Debian's Firefox, over plain HTTP."""

import pytest

from tests.support.browsers import WAIT_SECONDS, firefox
from tests.support.scripted import script
from tests.support.server import eventually

pytestmark = pytest.mark.tier2

ENTER, CONTROL, ESCAPE = "\ue007", "\ue009", "\ue00c"  # WebDriver's codes
CODE = "for x in y:\n    print(x**2)"
# Run with the browser's own rights: what scripts and the security policy have logged for one origin.
LOGGED_ERRORS = """return Services.console.getMessageArray()
  .filter((entry) => entry instanceof Ci.nsIScriptError && entry.sourceName.startsWith(arguments[0]))
  .filter((entry) => !(entry.flags & (Ci.nsIScriptError.warningFlag | Ci.nsIScriptError.infoFlag)))
  .map((entry) => entry.message);"""


def test_chatting_storing_copying_exporting_and_the_other_views(proxy, scripted, tmp_path):
    def find(selector):
        return browser.find_element("css selector", selector)

    def shows(selector, *expected):
        texts = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
        eventually(lambda: browser.execute_script(texts, [selector]) == list(expected), WAIT_SECONDS)

    def type_message(*keys):
        find("#chat:not([inert]):has(#order li) #message").send_keys(*keys)

    with firefox(tmp_path) as browser:
        browser.set_window_rect(width=1300, height=900)
        browser.navigate(proxy.url)
        script(scripted, f"<think>Squares.</think>```python\n{CODE}\n```", "Second try")
        type_message("Show code", ENTER)
        find("[data-focus=Regenerate]")
        shows(".thinking p, .code pre", "Squares.", CODE)
        shows("[data-scope=keyword]", "for", "in")
        find("[aria-label='Copy the code']").click()
        type_message(CONTROL, "v")
        assert find("#message").get_property("value") == CODE
        find("[data-focus=Regenerate]").click()
        assert "2 / 2" in find(".versions").text

        find("#new-chat").click()
        (tmp_path / "notes.txt").write_text("Some notes", encoding="utf-16")
        find("#attach-files").send_keys(str(tmp_path / "notes.txt"))
        shows("#attachments summary", "notes.txt · 1 line")
        proxy.deltas, proxy.hangs = [{"content": "Half an ans"}], True
        type_message("Go on", ENTER)
        shows("#messages .text", "Go on", "Half an ans")
        type_message("A draft")
        browser.refresh()
        shows("#messages .text", "Go on", "Half an ans")
        assert find("#message").get_property("value") == "A draft"
        proxy.deltas, proxy.hangs = [{"content": "wer"}], True
        find("[data-focus=Continue]").click()
        shows("#messages .text", "Go on", "Half an answer")
        find("#search").send_keys("second", ESCAPE)
        shows(".facts", "Stopped · tiny")
        shows("#conversations .title > :first-child", "Show code")

        find("#conversations .title").click()
        find("[aria-label='Export this conversation']").click()
        exported = tmp_path / "Show code.json"
        eventually(lambda: exported.exists() and exported.stat().st_size, WAIT_SECONDS)
        find("[aria-label='Delete this conversation']").click()
        find("[aria-label=Dismiss]").click()
        shows("#conversations .title")
        find("#import-files").send_keys(str(exported))
        shows("#conversations .title > :first-child", "Show code")

        for view, sign in {"models": ".model", "live": ".worker", "rope": "figure", "memory": ".mark"}.items():
            find(f"nav [href='#{view}']").click()
            find(f"#{view} {sign}")
        with browser.using_context("chrome"):
            assert browser.execute_script(LOGGED_ERRORS, [proxy.url]) == []
