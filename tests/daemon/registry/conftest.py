import pytest

from tests.support.models import write_tiny_model


@pytest.fixture(scope="session")
def model_files(tmp_path_factory):
    """Five tiny models that give different answers."""
    folder = tmp_path_factory.mktemp("models")
    return [write_tiny_model(folder / f"m{seed}.gguf", seed=seed, context=32768) for seed in range(5)]
