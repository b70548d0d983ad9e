from contextlib import closing

import pytest

from tests.kernels.devices import backend_names, cuda_names, open_device, open_named
from treadle.kernels.reference import ReferenceBackend


@pytest.fixture(params=backend_names())
def backend_name(request):
    return request.param


@pytest.fixture
def backend(backend_name):
    """Each backend that is held to the reference. A GPU's memory lasts until it closes, so each test has its own."""
    with closing(open_named(backend_name)) as opened:
        yield opened


@pytest.fixture(params=cuda_names(["shuffled"]))
def gpu(request):
    """The emulator, and a real GPU if there is one."""
    with closing(open_device(request.param)) as opened:
        yield opened


@pytest.fixture(scope="module")
def reference():
    return ReferenceBackend()
