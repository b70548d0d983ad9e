"""Real browsers for the console's tests, and the things that a user does on its page."""

import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.server import free_port

# Browsers trust 127.0.0.1 as they do HTTPS. Under this name for it, the page gets only what plain HTTP allows.
PLAIN_HOST = "treadle.test"
WAIT_SECONDS = 30
_CHROMIUM_OFFLINE = (
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    "--no-first-run",
    f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_READ_STORAGE = """async () => {
  const done = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
  const database = await done(indexedDB.open((await indexedDB.databases())[0].name));
  const read = (name) => done(database.transaction(name).objectStore(name).getAll());
  const tables = [...database.objectStoreNames].map(read);
  return JSON.stringify([await Promise.all(tables), { ...localStorage }, { ...sessionStorage }]);
}"""


@contextmanager
def chromium() -> Iterator:
    """Debian's Chromium, as a browser of Playwright's. It can reach only this machine."""
    from playwright.sync_api import sync_playwright

    assert shutil.which("chromium"), "this needs chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_CHROMIUM_OFFLINE)
        yield browser
        browser.close()


@contextmanager
def firefox(folder: Path) -> Iterator:
    """Debian's Firefox, through Marionette. Its profile and its downloads are in `folder`."""
    from marionette_driver.marionette import Marionette

    assert shutil.which("firefox-esr"), "this needs firefox-esr"
    with socket.socket() as dead_end:  # the proxy for every other host, which accepts no connection
        dead_end.bind(("127.0.0.1", 0))
        preferences = {
            "network.dns.localDomains": PLAIN_HOST,
            "network.proxy.type": 1,
            "network.proxy.no_proxies_on": PLAIN_HOST,
            "network.proxy.failover_direct": False,
            "network.proxy.allow_bypass": False,
            **dict.fromkeys(("network.proxy.http", "network.proxy.ssl"), "127.0.0.1"),
            **dict.fromkeys(("network.proxy.http_port", "network.proxy.ssl_port"), dead_end.getsockname()[1]),
            "dom.security.https_first": False,
            "browser.download.folderList": 2,
            "browser.download.dir": str(folder),
            "browser.download.alwaysOpenPanel": False,
            "ui.primaryPointerCapabilities": 6,  # a mouse, which a headless Firefox would not report
        }
        browser = Marionette(
            bin=str(Path(shutil.which("firefox-esr")).resolve()),
            app="fxdesktop",
            port=free_port(),
            headless=True,
            prefs=preferences,
            workspace=str(folder),
            gecko_log=str(folder / "gecko.log"),
        )
        try:
            browser.start_session({"strictFileInteractability": False})  # The file inputs are hidden behind buttons.
            browser.timeout.implicit = WAIT_SECONDS
            yield browser
        finally:
            browser.cleanup()


class ConsolePage:
    """A tab with the console in it. Whatever it lacks is Playwright's page's."""

    def __init__(self, page) -> None:
        self.page = page

    def __getattr__(self, name: str):
        return getattr(self.page, name)

    def wait_until_ready(self) -> None:
        self.page.wait_for_selector("#status[data-state=ready]", state="attached")
        self.page.wait_for_selector("#chat:not([inert]) #order li", state="attached")

    def reload(self) -> None:
        self.page.reload()
        self.wait_until_ready()

    def button(self, name: str, within: str = "body"):
        return self.page.locator(within).get_by_role("button", name=name, exact=True)

    def go_to(self, view: str) -> None:
        self.page.get_by_role("link", name=view, exact=True).click()

    def send(self, text: str) -> None:
        self.page.fill("#message", text)
        self.page.click("#send")

    def ask(self, text: str) -> None:
        self.send(text)
        self.wait_for_answer()

    def wait_for_answer(self) -> None:
        self.page.wait_for_selector("#stop", state="hidden")

    def enter_key(self, key: str) -> None:
        self.page.fill("dialog[open] #key", key)
        self.page.keyboard.press("Enter")

    def tab_to(self, selector: str, key: str = "Tab") -> None:
        for _ in range(150):
            if self.page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
            self.page.keyboard.press(key)
        raise AssertionError(f"the keyboard never reached {selector}")

    def import_file(self, data: bytes, name: str = "export.json") -> None:
        self.page.set_input_files("#import-files", {"name": name, "mimeType": "", "buffer": data})

    def export(self, within: str = "#sidebar") -> bytes:
        with self.page.expect_download() as download:
            self.button("Export all", within).click()
        return Path(download.value.path()).read_bytes()

    def stored(self) -> str:
        """All that the page has in IndexedDB, localStorage and sessionStorage, as JSON."""
        return self.page.evaluate(_READ_STORAGE)

    def pasted(self) -> str:
        """What the clipboard holds, found by pasting it into the message box."""
        self.page.fill("#message", "")
        self.page.keyboard.press("Control+v")
        return self.page.input_value("#message")

    def shows(self, selector: str, texts) -> None:
        """Wait until what matches has exactly these texts."""
        from playwright.sync_api import expect

        expect(self.page.locator(selector)).to_have_text(texts, timeout=1000 * WAIT_SECONDS)

    def shows_messages(self, *texts) -> None:
        self.shows("#messages .text", list(texts))

    def shows_titles(self, *titles) -> None:
        self.shows("#conversations .title > :first-child", list(titles))
