"""Daemons are slow to start, so tests share them."""

import pytest

from tests.support.models import smol_model, write_tiny_model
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
def smol_server():
    """The real model with every default, and so through Ray, but with its embeddings switched on."""
    with serving("-m", smol_model(), "--embeddings") as server:
        yield server


@pytest.fixture(scope="session")
def cramped_server():
    """The real model with a pool that holds only two full requests of its four."""
    with serving("-m", smol_model(), "--in-process", "-np", 4, "-c", 1024, "--request-ctx", 512) as server:
        yield server
