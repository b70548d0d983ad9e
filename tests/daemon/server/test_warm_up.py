import psutil

from tests.support.server import eventually, serving
from treadle.workers.text.chat.template import RENDER_FUNCTION


def test_the_templates_sandbox_starts_before_any_chat_asks_for_it(tiny_file):
    with serving("-m", tiny_file, "--in-process", "-c", 64, "-t", 1) as server:
        daemon = psutil.Process(server.process.pid)
        eventually(lambda: any(RENDER_FUNCTION in child.cmdline() for child in daemon.children()), seconds=30)
