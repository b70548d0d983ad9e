from contextlib import closing

import pytest

from tests.kernels.devices import backend_names, cuda_names, open_device, open_named
from treadle.kernels.reference import ReferenceBackend

# The emulator compiles each weight format apart, in over a second. It checks the others in tier 2.
TIER_1_EMULATED_FORMATS = {"F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_K", "Q6_K", "MXFP4"}


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if item.path.name == "test_contract_matmul.py" and parameters.get("backend_name") == "shuffled":
        formats = parameters.get("formats") or [parameters.get("format", "F32")]
        if not TIER_1_EMULATED_FORMATS.issuperset(formats):
            item.add_marker(pytest.mark.tier2)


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
