import resource

import pytest

from treadle.daemon.system.shortages import with_memory_limits


@pytest.mark.parametrize(
    "cause", ["[Errno 12] Cannot allocate memory", "RuntimeError: can't start new thread", "its process died"]
)
def test_a_memory_limit_is_named_once_and_only_where_it_can_be_the_cause(monkeypatch, cause):
    limits = {resource.RLIMIT_AS: 1 << 30, resource.RLIMIT_DATA: resource.RLIM_INFINITY}
    monkeypatch.setattr(resource, "getrlimit", lambda limit: (limits[limit], resource.RLIM_INFINITY))
    expected = f"{cause}; `ulimit -v` allows each process only 1,024 MiB: raise it"
    assert with_memory_limits(cause) == with_memory_limits(expected) == expected
    assert with_memory_limits("port 8080 is in use") == "port 8080 is in use"
    limits[resource.RLIMIT_AS] = resource.RLIM_INFINITY
    assert with_memory_limits(cause) == cause
