"""Daemons are slow to start, so tests share them."""

import pytest

from tests.support.chats import AGENT_TEMPLATE, CONTROL, FIM_MARKERS, MARKERS, write_marked_model
from tests.support.models import smol_model, write_tiny_model
from tests.support.scripted import SCRIPTED
from tests.support.server import serving


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    """Its context is long enough that a stream is still running when a test disturbs it."""
    return write_tiny_model(tmp_path_factory.mktemp("daemon") / "tiny.gguf", context=32768)


@pytest.fixture(scope="session")
def tiny_server(tiny_file):
    flags = "--in-process", "-a", "tiny", "-np", 4, "--request-ctx", 512, "-t", 1, "--embeddings"
    with serving("-m", tiny_file, *flags) as server:
        yield server


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    """A scripted model that reasons, calls tools and fills in the middle. It has keys, so that tenants can differ."""
    folder = tmp_path_factory.mktemp("agent")
    model = write_marked_model(folder / "m.gguf", CONTROL, AGENT_TEMPLATE, MARKERS + FIM_MARKERS, context=8192)
    flags = "--in-process", "-a", "tiny", "-np", 2, "-t", 1, "--embeddings", "--api-key", "first,second"
    with serving("-m", model, *flags, command=SCRIPTED) as server:
        yield server.with_key("first")


@pytest.fixture(scope="session")
def smol_server():
    """The real model with every default, and so through Ray, but with its embeddings switched on."""
    with serving("-m", smol_model(), "--embeddings") as server:
        yield server


@pytest.fixture(scope="session")
def cramped_server():
    """The real model with a pool that holds only two full requests of its four."""
    with serving("-m", smol_model(), "--in-process", "-np", 4, "-c", 1024, "--request-ctx", 512) as server:
        yield server
