import pytest

from tests.support.vision import write_idefics3


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("seeing") / "tiny")


@pytest.fixture(scope="module", autouse=True)
def own_cache(checkpoint):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_CACHE", str(checkpoint.parent / "cache"))
        yield
