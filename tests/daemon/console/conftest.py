"""The browser and the daemons that the console's tests share."""

import pytest

from tests.support.browsers import PLAIN_HOST, WAIT_SECONDS, ConsolePage, chromium
from tests.support.chats import AGENT_TEMPLATE, CONTROL, MARKERS, write_marked_model
from tests.support.proxy import proxying
from tests.support.scripted import SCRIPTED, script
from tests.support.server import serving


@pytest.fixture(scope="module")
def browser():
    """It is a module's, since Playwright runs an event loop, which other tests' loops cannot run beside."""
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def _scripted_server(tmp_path_factory):
    model = write_marked_model(
        tmp_path_factory.mktemp("console") / "m.gguf", CONTROL, AGENT_TEMPLATE, MARKERS, context=32768
    )
    flags = "--in-process", "-a", "tiny", "-np", 1, "-t", 1, "--request-ctx", 32768
    flags += "--keep-usage", "--usage-file", model.with_name("usage.db")
    with serving("-m", model, *flags, command=SCRIPTED) as server:
        yield server


@pytest.fixture
def scripted(_scripted_server):
    """A daemon with one slot, whose model says what `script` tells it to."""
    script(_scripted_server)
    return _scripted_server


@pytest.fixture
def proxy(scripted):
    """It serves that daemon under a prefix, and over what a browser takes for plain HTTP."""
    with proxying(scripted) as proxy:
        proxy.url = proxy.url.replace("127.0.0.1", PLAIN_HOST)
        yield proxy


class Profile:
    """One person's browser. Its pages may log no error, break no policy, and fetch only the console's URLs."""

    def __init__(self, browser, **options):
        self.context = browser.new_context(**{"viewport": {"width": 1280, "height": 800}} | options)
        self.context.set_default_timeout(1000 * WAIT_SECONDS)
        self.faults = []
        self.expected_failures = []  # Chromium logs each refused call, so a test names those that it provokes.

    def open(self, url, is_ready=True):
        page = ConsolePage(self.context.new_page())
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        page.on("console", self._note)
        page.on("request", lambda request: request.url.startswith(url) or self.faults.append(request.url))
        page.goto(url)
        if is_ready:
            page.wait_until_ready()
        return page

    def _note(self, message):
        is_refusal = message.text.startswith("Failed to load resource")
        is_expected = is_refusal and any(cause in message.text for cause in self.expected_failures)
        if message.type in ("error", "warning") and not is_expected:
            self.faults.append(f"{message.text} {message.location['url']}")


@pytest.fixture
def new_profile(browser):
    profiles = []

    def create(**options):
        profiles.append(Profile(browser, **options))
        return profiles[-1]

    yield create
    for profile in profiles:
        profile.context.close()
    assert not [fault for profile in profiles for fault in profile.faults]


@pytest.fixture
def profile(new_profile):
    return new_profile()


@pytest.fixture
def page(profile, proxy):
    return profile.open(proxy.url)
