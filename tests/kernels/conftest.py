from contextlib import closing

import pytest

from treadle.kernels.choose import available_kernels, open_backend
from treadle.kernels.reference import ReferenceBackend


@pytest.fixture(scope="module", params=[name for name in available_kernels() if name != "reference"])
def backend(request):
    """Each backend that is held to the reference."""
    with closing(open_backend(request.param, threads=3)) as opened:
        yield opened


@pytest.fixture(scope="module")
def reference():
    return ReferenceBackend()
